"""Reads an image of any form as upright 8-bit RGB, and writes image files."""

import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import cv2
import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from patchcanary.core.errors import BadImageError, first_line
from patchcanary.core.files import write_atomically
from patchcanary.media.jpeg import check_jpeg, is_motion_jpeg
from patchcanary.media.levels import to_eight_bits
from patchcanary.ops.pixels import Pixels

if TYPE_CHECKING:
    from torch import Tensor

MAX_PIXELS = 80_000_000
RAW_SUFFIXES = {".dng", ".cr2", ".cr3", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw"}
# The formats are listed so that a file cannot pick a decoder such as EPS, which runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000")
_TIFF_BITS_PER_SAMPLE = 258

ImageLike: TypeAlias = "str | os.PathLike[str] | Image.Image | np.ndarray | Tensor"


def read_image(file: Path | bytes) -> Pixels:
    """(H, W, 3) RGB from a file or its content. Raises `BadImageError` if it is damaged or has several frames."""
    with _opened(file) as image:
        if _page_count(image) > 1:
            raise BadImageError(f"it has {_page_count(image)} frames: pass them one by one, or use `patchcanary scan`")
        return _from_pillow(image)


def read_pages(path: Path) -> Iterator[Pixels]:
    """Every frame of an image file as (H, W, 3) RGB: one, unless it is animated or has pages."""
    with _opened(path) as image:
        for page in range(_page_count(image)):
            image.seek(page)
            yield _from_pillow(image)


def read_picture(path: Path) -> Pixels:
    """A patch or a probe as (H, W, 3) RGB, or (H, W, 4) with its opacity if parts of it are transparent."""
    try:
        with _opened(path) as image:
            colour = _from_pillow(image)
            if not image.has_transparency_data:
                return colour
            opacity = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))[..., 3]
            return colour if opacity.min() == 255 else np.dstack([colour, opacity])
    except BadImageError as error:
        raise BadImageError(f"cannot read {path}: {error}") from error


def write_image(path: Path, pixels: Pixels) -> None:
    """Write (H, W, 3) RGB, in the format that the suffix names."""
    write_atomically(path, encode_image(pixels, path.suffix))


def encode_image(pixels: Pixels, suffix: str) -> bytes:
    """(H, W, 3) RGB as the content of a file with this suffix, such as ".jpg"."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, Image.registered_extensions()[suffix.lower()], quality=92)
    return buffer.getvalue()


def as_pixels(image: ImageLike, *, bgr: bool = False) -> Pixels:
    """(H, W, 3) RGB from a path, a PIL image, an (H, W, C) array or a (C, H, W) tensor.

    Arrays and tensors hold uint8, uint16, or floats in 0..1. `bgr` applies only to arrays and tensors.

    >>> as_pixels(np.array([[[0.0, 0.2, 1.0]]]), bgr=True).tolist()
    [[[255, 51, 0]]]
    """
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image))
    if isinstance(image, Image.Image):
        with _decoding():
            return _from_pillow(image)
    if isinstance(image, np.ndarray):
        return _from_array(image, bgr)
    # A caller who holds a tensor has imported PyTorch already.
    if (torch := sys.modules.get("torch")) and isinstance(image, torch.Tensor):
        values = image.detach().cpu()
        array = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
        is_channels_first = array.ndim == 3 and len(array) in (1, 3, 4)
        return _from_array(array.transpose(1, 2, 0) if is_channels_first else array, bgr)
    raise BadImageError(f"expected a path, a PIL image, an array or a tensor, not {type(image).__name__}")


def is_image(path: Path) -> bool:
    """Whether the file starts as an image in a format that is read here, whatever its name."""
    try:
        with _opened(path):
            return True
    except BadImageError:
        return False


def check_size(height: int, width: int) -> None:
    """Raise `BadImageError` for a picture that is too large to decode."""
    if height * width > MAX_PIXELS:
        raise BadImageError(f"{width} x {height} is over the limit of {MAX_PIXELS // 10**6} megapixels: scale it down")


def _from_array(array: np.ndarray, bgr: bool = False) -> Pixels:
    shape = array.shape
    array = array[..., None] if array.ndim == 2 else array
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or array.size == 0:
        raise BadImageError(f"expected height x width x 1, 3 or 4 channels, not {shape}")
    check_size(array.shape[0], array.shape[1])
    array = _eight_bit(array[..., :3])
    if array.shape[2] == 1:
        return array.repeat(3, 2)
    return np.ascontiguousarray(array[..., ::-1] if bgr else array)


def _eight_bit(array: np.ndarray) -> Pixels:
    if array.dtype.kind == "u" and array.dtype.itemsize <= 2:
        return to_eight_bits(array)
    if array.dtype.kind != "f":
        raise BadImageError(f"pixels must be uint8, uint16 or floats in 0..1, not {array.dtype}")
    if not (array.min() >= -1e-4 and array.max() <= 1 + 1e-4):
        raise BadImageError(f"float pixels must lie in 0..1, not {array.min():g}..{array.max():g}: scale them")
    return np.rint(array.astype(np.float32) * 255).astype(np.uint8)


def _from_pillow(image: Image.Image) -> Pixels:
    check_size(image.height, image.width)
    if image.format in ("JPEG", "MPO") and image.tell() == 0 and (content := _content(image)):
        check_jpeg(content)
        if is_motion_jpeg(content):
            raise BadImageError("it is a run of JPEG frames: pass them one by one, or use `patchcanary scan`")
    if _may_have_deep_colour(image) and (content := _content(image)):
        image = _with_deep_colour(image, content)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        return _from_array(to_eight_bits(np.asarray(image)))
    # A palette is converted by way of RGBA, or Pillow warns of its transparency.
    return _from_array(np.array(image.convert("RGBA" if image.mode == "P" else "RGB")))


def _content(image: Any) -> bytes:
    """The bytes of the image's file. Empty once Pillow has decoded them, since the caller may have drawn on it."""
    if not getattr(image, "tile", None) or image.fp is None:
        return b""
    image.fp.seek(0)
    return image.fp.read()


def _may_have_deep_colour(image: Any) -> bool:
    if image.mode not in ("RGB", "RGBA", "LA"):
        return False
    if image.format == "TIFF":
        return np.max(image.tag_v2.get(_TIFF_BITS_PER_SAMPLE, 8)) > 8
    if image.format == "PNG":
        return any(";16" in tile[3] for tile in image.tile)
    return image.format == "JPEG2000" or (image.format == "PPM" and any(tile[0] != "raw" for tile in image.tile))


def _with_deep_colour(image: Image.Image, content: bytes) -> Image.Image:
    """The image as OpenCV reads it. Pillow keeps only the top 8 of 16 bits, nearly empty if a camera has 10 or 12."""
    page = image.tell()
    is_read, pages = cv2.imdecodemulti(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED, range=(page, page + 1))
    if not is_read:
        raise BadImageError("its 16-bit colours cannot be read: save it as PNG")
    if pages[0].dtype == np.uint8:
        return image
    deep = Image.fromarray(_from_array(pages[0], bgr=True))
    if image.format != "TIFF":  # OpenCV has turned a TIFF upright, and no other.
        deep.info["exif"] = image.getexif().tobytes()
    return deep


def _page_count(image: Image.Image) -> int:
    # A phone's JPEG may carry a depth or gain map as a second picture.
    return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)


@contextmanager
def _opened(file: Path | bytes) -> Iterator[Image.Image]:
    # Ultralytics replaces Image.open with one that installs a package when a file is not recognised.
    open_image = getattr(sys.modules.get("ultralytics.utils.patches"), "_image_open", Image.open)
    with _decoding():
        if not (len(file) if isinstance(file, bytes) else file.stat().st_size):
            raise BadImageError("the file is empty")
        # Most raw formats are TIFF files, of which Pillow would read only the thumbnail.
        if isinstance(file, Path) and file.suffix.lower() in RAW_SUFFIXES:
            raise BadImageError("a camera's raw format cannot be read: save it as JPEG or PNG")
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = open_image(io.BytesIO(file) if isinstance(file, bytes) else file, formats=_FORMATS)
        with image:
            yield image


@contextmanager
def _decoding() -> Iterator[None]:
    # Training code often switches this on, and Pillow then pads a cut file silently.
    was_lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        yield
    except BadImageError:
        raise
    except UnidentifiedImageError as error:
        raise BadImageError("the file is damaged or in a format that cannot be read: save it as JPEG or PNG") from error
    except Image.DecompressionBombError as error:
        raise BadImageError(f"it is over the limit of {MAX_PIXELS // 10**6} megapixels: scale it down") from error
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise BadImageError(getattr(error, "strerror", None) or first_line(error)) from error
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = was_lenient
