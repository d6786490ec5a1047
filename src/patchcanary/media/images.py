"""Reads an image of any form as upright 8-bit RGB, and writes image files."""

import io
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from patchcanary.core.errors import BadImageError, first_line
from patchcanary.core.files import write_atomically
from patchcanary.ops.pixels import Pixels

if TYPE_CHECKING:
    from torch import Tensor

MAX_PIXELS = 80_000_000
RAW_SUFFIXES = {".dng", ".cr2", ".cr3", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw"}
# The formats are listed so that a file cannot pick a decoder such as EPS, which runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000")
_TIFF_BITS_PER_SAMPLE = 258

ImageLike: TypeAlias = "str | os.PathLike[str] | Image.Image | np.ndarray | Tensor"
_WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_ENOUGH_LEVELS = 48
_SAMPLES = 100_000
JPEG_START = b"\xff\xd8\xff"
_JPEG_END = b"\xff\xd9"
_JPEG_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_START_OF_SCAN, _FIRST_METADATA = 0xDA, 0xE0
_FRAME_HEADERS = (b"\xc0", b"\xc1", b"\xc2")
# libjpeg-turbo gives these warnings for whole pictures: many cameras add padding, or write a loose header.
_HARMLESS = re.compile(r"data: (\d|1[0-6]) extraneous bytes|Invalid SOS parameters|subsampling|color conversion")
_MOST_BYTES_BETWEEN_FRAMES = 512
_MOST_BYTES_IN_TWO_FRAMES = 32_000_000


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
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, Image.registered_extensions()[path.suffix.lower()], quality=92)
    write_atomically(path, buffer.getvalue())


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
    with suppress(BadImageError), _opened(path):
        return True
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
    array = array[..., :3]
    if array.dtype.kind == "u" and array.dtype.itemsize <= 2:
        array = to_eight_bits(array)
    elif array.dtype.kind != "f":
        raise BadImageError(f"pixels must be uint8, uint16 or floats in 0..1, not {array.dtype}")
    elif array.min() >= -1e-4 and array.max() <= 1 + 1e-4:
        array = _scaled(array, 0, 1)
    else:
        raise BadImageError(f"float pixels must lie in 0..1, not {array.min():g}..{array.max():g}: scale them")
    if array.shape[2] == 1:
        return array.repeat(3, 2)
    return np.ascontiguousarray(array[..., ::-1] if bgr else array)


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


def to_eight_bits(values: NDArray[np.number]) -> Pixels:
    """Integers or floats of any shape and range, as uint8 of the same shape.

    White is the top of the smallest usual range that holds the values: 0..1 for floats, or 8, 10, 12, 14 or 16 bits.
    If that would flatten the picture, as it does a thermal camera's, its own range is stretched instead.

    >>> to_eight_bits(np.array([0, 2048, 4095], np.uint16)).tolist()
    [0, 128, 255]
    >>> to_eight_bits(np.array([7400, 7402, 7410], np.uint16)).tolist()
    [0, 51, 255]
    """
    if values.dtype == np.uint8:
        return values.view(np.uint8)
    if not np.isfinite(values).all():
        raise BadImageError("some of its values are not numbers: fill them in")
    sample = np.random.default_rng(0).choice(values.ravel(), _SAMPLES) if values.size > _SAMPLES else values.ravel()
    sample = sample.astype(np.float64)
    # The brightest and darkest tenths are left out, so that a fire or a dead pixel cannot pass for contrast.
    low, high = np.percentile(sample, 10, method="lower"), np.percentile(sample, 90, method="higher")
    levels = np.unique(sample[(sample >= low) & (sample <= high)])
    whites = _WHITES if values.dtype.kind == "f" else _WHITES[1:]
    darkest, brightest = float(values.min()), float(values.max())
    ranges = [(0.0, float(top)) for top in whites if darkest >= 0 and brightest <= top][:1]
    ranges.append(tuple(np.percentile(sample, [0.1, 99.9], method="nearest")))
    for black, white in ranges:
        if white > black and len(np.unique(_scaled(levels, black, white))) >= min(_ENOUGH_LEVELS, 0.75 * len(levels)):
            return _scaled(values, black, white)
    # Histogram equalisation is the last resort: each of the 256 levels gets as many pixels as the next.
    return np.searchsorted(np.quantile(sample, np.arange(1, 256) / 256), values).astype(np.uint8)


def _scaled(values: NDArray[np.number], black: float, white: float) -> Pixels:
    shares = (values.astype(np.float32) - np.float32(black)) / np.float32(white - black)
    return np.rint(shares.clip(0, 1) * 255).astype(np.uint8)


def check_jpeg(content: bytes) -> None:
    """Raise `BadImageError` unless the compressed data describes the whole picture, and ends where it does.

    Pillow and OpenCV would decode zeros or garbage as if they were the picture.
    """
    segments, scan_start = _read_jpeg_header(content)
    if content.find(_JPEG_END, scan_start) < 0:
        raise BadImageError("the file is truncated or damaged: its picture has no end")
    # Only the first complaint is reported, so the metadata is left out, and with it any complaint about that.
    tables = b"".join(segment for segment in segments if segment[1] < _FIRST_METADATA)
    try:
        # The smallest scale is the quickest, and still reads all the data.
        simplejpeg.decode_jpeg(JPEG_START[:2] + tables + content[scan_start:], min_height=1, min_width=1, strict=True)
    except ValueError as error:
        if not _HARMLESS.search(str(error)):
            raise BadImageError(f"the file is damaged ({error})") from error


def is_motion_jpeg(content: bytes) -> bool:
    """Whether a second picture of the same size follows the first, other than a photo's depth or gain map."""
    segments, scan_start = _read_jpeg_header(content)
    end = content.find(_JPEG_END, scan_start)
    second = content.find(JPEG_START, end, end + _MOST_BYTES_BETWEEN_FRAMES)
    if end < 0 or second < 0 or any(segment[4:8] == b"MPF\0" for segment in segments):
        return False
    headers = segments, _read_jpeg_header(content[second:])[0]
    size, next_size = ([segment for segment in header if segment[1:2] in _FRAME_HEADERS] for header in headers)
    return size == next_size


def holds_motion_jpeg(path: Path) -> bool:
    """`is_motion_jpeg` for a file of any length and format."""
    with path.open("rb") as file:
        start = file.read(len(JPEG_START))
        return start == JPEG_START and is_motion_jpeg(start + file.read(_MOST_BYTES_IN_TWO_FRAMES))


def _read_jpeg_header(content: bytes) -> tuple[list[bytes], int]:
    """The segments before the compressed data, and where that starts."""
    segments: list[bytes] = []
    position = 2
    while match := _JPEG_SEGMENT.search(content, position):
        if match[1][0] == _START_OF_SCAN:
            return segments, match.start()
        position = match.start() + 2 + int.from_bytes(match[2])
        segments.append(content[match.start() : position])
    return segments, len(content)
