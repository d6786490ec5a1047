"""Finds damage in a JPEG. Pillow and OpenCV decode zeros or garbage as if they were the picture."""

import re
from pathlib import Path

import simplejpeg

from patchcanary.core.errors import BadImageError

JPEG_START = b"\xff\xd8\xff"
_END = b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_START_OF_SCAN, _FIRST_METADATA = 0xDA, 0xE0
_FRAME_HEADERS = (0xC0, 0xC1, 0xC2)
# libjpeg-turbo gives these warnings for whole pictures: many cameras add padding, or write a loose header.
_HARMLESS = re.compile(r"data: (\d|1[0-6]) extraneous bytes|Invalid SOS parameters|subsampling|color conversion")
_MOST_BYTES_BETWEEN_FRAMES = 512
_MOST_BYTES_IN_TWO_FRAMES = 32_000_000


def check_jpeg(content: bytes) -> None:
    """Raise `BadImageError` unless the compressed data describes the whole picture, and ends where it does."""
    segments, scan_start = _read_header(content)
    if content.find(_END, scan_start) < 0:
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
    segments, scan_start = _read_header(content)
    end = content.find(_END, scan_start)
    second = content.find(JPEG_START, end, end + _MOST_BYTES_BETWEEN_FRAMES)
    if end < 0 or second < 0 or any(segment[4:8] == b"MPF\0" for segment in segments):
        return False
    return _frame_headers(segments) == _frame_headers(_read_header(content[second:])[0])


def holds_motion_jpeg(path: Path) -> bool:
    """`is_motion_jpeg` for a file of any length and format."""
    with path.open("rb") as file:
        start = file.read(len(JPEG_START))
        return start == JPEG_START and is_motion_jpeg(start + file.read(_MOST_BYTES_IN_TWO_FRAMES))


def _read_header(content: bytes) -> tuple[list[bytes], int]:
    """The segments before the compressed data, and where that starts."""
    segments: list[bytes] = []
    position = 2
    while match := _SEGMENT.search(content, position):
        if match[1][0] == _START_OF_SCAN:
            return segments, match.start()
        position = match.start() + 2 + int.from_bytes(match[2])
        segments.append(content[match.start() : position])
    return segments, len(content)


def _frame_headers(segments: list[bytes]) -> list[bytes]:
    return [segment for segment in segments if segment[1:2] and segment[1] in _FRAME_HEADERS]
