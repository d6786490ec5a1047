"""Finds the damage to H.264 and HEVC that FFmpeg covers up without a word: lost frames, and zeroed data.

In H.264, each slice header holds `frame_num`, which goes up by one after every frame that others may refer to
(ITU-T H.264, sections 7.3.2.1.1 and 7.4.3). A jump in it tells a lost frame from a frame rate that varies.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

_SLICE, _IDR_SLICE, _SEQUENCE_PARAMETERS, _PICTURE_PARAMETERS = 1, 5, 7, 8
_HEVC_SLICE_TYPES = 32
# Zeros may pad a unit's end, and some muxers leave a start code and one more unit there.
_ZEROS = re.compile(rb"\x00\x00\x00[^\x00\x01]")
_PROFILES_WITH_CHROMA_FORMAT = {44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244}
_SLICE_HEADER_BYTES, _PARAMETER_BYTES = 24, 1024


class _Bits:
    """Reads the fields of a NAL unit. Raises ValueError past its end."""

    def __init__(self, payload: bytes) -> None:
        unescaped = payload.replace(b"\0\0\3", b"\0\0")
        self._bits = "".join(f"{byte:08b}" for byte in unescaped)
        self._position = 0

    def fixed(self, count: int) -> int:
        start = self._position
        self._position += count
        return int(self._bits[start : self._position], 2)

    def unsigned(self) -> int:
        """An Exp-Golomb number."""
        zeros = self._bits.index("1", self._position) - self._position
        return self.fixed(2 * zeros + 1) - 1

    def signed(self) -> int:
        code = self.unsigned()
        return (code + 1) // 2 if code % 2 else -code // 2


@dataclass(frozen=True)
class _Sequence:
    """What it takes to read and count `frame_num`."""

    frame_num_bits: int
    has_colour_planes: bool
    has_fields: bool


class Bitstream:
    """Checks the packets of one "h264" or "hevc" stream, whose header is `extradata`. Give every packet, in order."""

    def __init__(self, codec: str, extradata: bytes | None) -> None:
        self._is_h264 = codec == "h264"
        self._sequences: dict[int, _Sequence] = {}
        self._sequence_of_picture: dict[int, int] = {}
        self._expected: set[int] = set()
        # MP4 and Matroska put a length before each unit. The other containers put a start code.
        header, length_at = extradata or b"", 4 if self._is_h264 else 21
        has_lengths = len(header) > length_at + 1 and header[0] == 1
        self._length_bytes = (header[length_at] & 3) + 1 if has_lengths else 0
        if self._is_h264:
            self._read(_units_of_avc_header(header) if has_lengths else self._units(header), is_key=False)

    def follows_a_loss(self, packet: bytes, *, is_key: bool) -> bool:
        """Whether a frame that others refer to is missing before this packet. HEVC's decoder tells that itself."""
        return self._is_h264 and self._read(self._units(packet), is_key)

    def is_partly_zeroed(self, packet: bytes) -> bool:
        """Whether its picture data holds three zero bytes in a row, which both standards forbid."""
        return any(self._is_slice(unit) and _ZEROS.search(unit) for unit in self._units(packet) if unit)

    def _is_slice(self, unit: bytes) -> bool:
        return unit[0] & 31 in (_SLICE, _IDR_SLICE) if self._is_h264 else unit[0] >> 1 < _HEVC_SLICE_TYPES

    def _units(self, packet: bytes) -> Iterator[bytes]:
        if not self._length_bytes:
            yield from packet.split(b"\0\0\1")[1:]
            return
        position = 0
        while position < len(packet):
            start = position + self._length_bytes
            position = start + int.from_bytes(packet[position:start])
            yield packet[start:position]

    def _read(self, units: Iterator[bytes], is_key: bool) -> bool:
        is_lost = False
        for unit in filter(None, units):
            kind = unit[0] & 31
            # A header that makes no sense is the decoder's to report.
            with suppress(ValueError, KeyError):
                if kind == _SEQUENCE_PARAMETERS:
                    number, sequence = _read_sequence(_Bits(unit[1:_PARAMETER_BYTES]))
                    self._sequences[number] = sequence
                elif kind == _PICTURE_PARAMETERS:
                    bits = _Bits(unit[1:_SLICE_HEADER_BYTES])
                    number = bits.unsigned() % 256
                    self._sequence_of_picture[number] = bits.unsigned()
                elif kind in (_SLICE, _IDR_SLICE):
                    is_lost |= self._count_slice(unit, is_key)
        return is_lost

    def _count_slice(self, unit: bytes, is_key: bool) -> bool:
        bits = _Bits(unit[1:_SLICE_HEADER_BYTES])
        first_macroblock, _slice_type, picture = bits.unsigned(), bits.unsigned(), bits.unsigned()
        if first_macroblock > 0:
            return False
        sequence = self._sequences[self._sequence_of_picture[picture]]
        if sequence.has_colour_planes and bits.fixed(2) > 0:
            return False
        frame_num = bits.fixed(sequence.frame_num_bits)
        is_lost = bool(self._expected) and frame_num not in self._expected and unit[0] & 31 != _IDR_SLICE

        is_reference = unit[0] >> 5 > 0
        self._expected = {(frame_num + is_reference) % 2**sequence.frame_num_bits}
        if sequence.has_fields:  # The two fields of a frame share a number.
            self._expected.add(frame_num)
        if is_key:  # A key frame may start the count again.
            self._expected.add(1)
        return is_lost


def _units_of_avc_header(header: bytes) -> Iterator[bytes]:
    """The sequence parameters, then the picture parameters, each list after its count."""
    position = 5
    for count_mask in (31, 255):
        count = int.from_bytes(header[position : position + 1]) & count_mask
        position += 1
        for _ in range(count):
            start = position + 2
            position = start + int.from_bytes(header[position:start])
            yield header[start:position]


def _read_sequence(bits: _Bits) -> tuple[int, _Sequence]:
    profile, _constraints_and_level, number = bits.fixed(8), bits.fixed(16), bits.unsigned()
    has_colour_planes = False
    if profile in _PROFILES_WITH_CHROMA_FORMAT:
        is_444 = bits.unsigned() == 3
        has_colour_planes = is_444 and bits.fixed(1) == 1
        _luma_depth, _chroma_depth, _is_lossless = bits.unsigned(), bits.unsigned(), bits.fixed(1)
        if bits.fixed(1):
            _skip_scaling_lists(bits, 12 if is_444 else 8)
    frame_num_bits = bits.unsigned() + 4
    if number > 31 or frame_num_bits > 16:
        raise ValueError("the sequence parameters are out of range")
    _skip_picture_order(bits)
    _references, _allows_gaps, _width, _height = bits.unsigned(), bits.fixed(1), bits.unsigned(), bits.unsigned()
    return number, _Sequence(frame_num_bits, has_colour_planes, has_fields=bits.fixed(1) == 0)


def _skip_scaling_lists(bits: _Bits, count: int) -> None:
    for index in range(count):
        if bits.fixed(1):
            scale = 8
            for _ in range(16 if index < 6 else 64):
                scale = (scale + bits.signed()) % 256
                if scale == 0:
                    break


def _skip_picture_order(bits: _Bits) -> None:
    method = bits.unsigned()
    if method == 0:
        bits.unsigned()
    elif method == 1:
        _is_always_zero, _offset, _field_offset = bits.fixed(1), bits.signed(), bits.signed()
        for _ in range(bits.unsigned()):
            bits.signed()
