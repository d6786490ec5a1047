"""From whatever form an image comes in to upright 8-bit RGB."""

import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from torch import Tensor

from patchcanary.core.errors import BadImageError, first_line
from patchcanary.core.files import write_atomically
from patchcanary.ops.pixels import Pixels
from patchcanary.training.tensors import to_tensor

MAX_PIXELS = 80_000_000
# Named, so that a file cannot pick a decoder such as EPS, which runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000")

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor


def read_pages(path: Path) -> Iterator[Pixels]:
    """Every frame of an image file: one, unless it is animated or has pages."""
    with _opened(path) as image:
        for page in range(_page_count(image)):
            image.seek(page)
            yield _from_pillow(image)


def read_image(path: Path) -> Pixels:
    with _opened(path) as image:
        if _page_count(image) > 1:
            raise BadImageError(f"it has {_page_count(image)} frames: pass them one by one, or use `patchcanary scan`")
        return _from_pillow(image)


def read_picture(path: Path) -> Tensor:
    """A patch or a probe as a tensor, with a fourth channel if parts of it are transparent."""
    try:
        with _opened(path) as image:
            colour = _from_pillow(image)
            if image.has_transparency_data:
                opacity = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))[..., 3:]
                if opacity.min() < 255:
                    return to_tensor(np.concatenate([colour, opacity], 2))
            return to_tensor(colour)
    except BadImageError as error:
        raise BadImageError(f"cannot read {path}: {error}") from error


def write_image(path: Path, pixels: Pixels) -> None:
    """The suffix picks the format."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, Image.registered_extensions()[path.suffix.lower()], quality=92)
    write_atomically(path, buffer.getvalue())


def as_pixels(image: ImageLike, *, bgr: bool = False) -> Pixels:
    """Arrays are (H, W, C) and tensors (C, H, W). `bgr` applies to those two alone."""
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image))
    if isinstance(image, Image.Image):
        with _decoding():
            return _from_pillow(image)
    if isinstance(image, Tensor):
        values = image.detach().cpu()
        values = values.float() if values.dtype == torch.bfloat16 else values
        channels_first = values.ndim == 3 and len(values) in (1, 3, 4)
        return _from_array((values.permute(1, 2, 0) if channels_first else values).numpy(), bgr)
    if isinstance(image, np.ndarray):
        return _from_array(image, bgr)
    raise BadImageError(f"expected a path, a PIL image, an array or a tensor, not {type(image).__name__}")


def check_size(height: int, width: int) -> None:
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
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        # Cameras often store 8, 10 or 12 bits in a 16-bit file, which would look black at full scale.
        white = next(limit for limit in (255, 1023, 4095, 65535) if array.max() <= limit)
        return np.rint(array * np.float32(255 / white)).astype(np.uint8)
    if array.dtype.kind != "f":
        raise BadImageError(f"pixels must be uint8, uint16 or floats in 0..1, not {array.dtype}")
    if not (array.min() >= -1e-4 and array.max() <= 1 + 1e-4):
        raise BadImageError(f"float pixels must lie in 0..1, not {array.min():g}..{array.max():g}: scale them")
    return np.rint(array.astype(np.float32) * 255).astype(np.uint8)


def _from_pillow(image: Image.Image) -> Pixels:
    check_size(image.height, image.width)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65535:
            raise BadImageError("its values do not fit 16 bits: save it with 8 or 16")
        return _from_array(values.astype(np.uint16))
    if image.mode == "P":
        image = image.convert("RGBA")
    return _from_array(np.asarray(image if image.mode == "F" else image.convert("RGB")))


def _page_count(image: Image.Image) -> int:
    # A phone's JPEG may carry a depth or gain map as a second picture.
    return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    # Ultralytics replaces Image.open with one that installs a package when a file is not recognised.
    open_image = getattr(sys.modules.get("ultralytics.utils.patches"), "_image_open", Image.open)
    with _decoding():
        if path.stat().st_size == 0:
            raise BadImageError("the file is empty")
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = open_image(path, formats=_FORMATS)
        with image:
            yield image


@contextmanager
def _decoding() -> Iterator[None]:
    # Training code often switches this on, and Pillow then pads a cut file without a word.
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
