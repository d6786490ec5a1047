"""Finds the damage to H.264 and HEVC that FFmpeg conceals without reporting it: lost frames, and zeroed data.

In H.264, each slice header holds `frame_num`, which goes up by one after every reference frame (ITU-T H.264, sections
7.3.2.1.1 and 7.4.3). A jump in that number tells a lost frame from a frame rate that varies.
"""

import re
from contextlib import suppress

_SLICE, _IDR_SLICE, _SEQUENCE_PARAMETERS = 1, 5, 7
_HEVC_SLICE_TYPES = 32
# Zeros may pad a unit's end, and some muxers leave a start code and one more unit there.
_ZEROS = re.compile(rb"\x00\x00\x00[^\x00\x01]")
_PROFILES_WITH_CHROMA_FORMAT = {44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244}
_SLICE_HEADER_BYTES, _PARAMETER_BYTES = 24, 1024
_AVC_HEADER_BYTES = 8
"""In the header of an MP4 or Matroska stream, the first sequence parameters start after this many bytes."""


class _Bits:
    """Reads the fields of a NAL unit. Raises ValueError past its end."""

    def __init__(self, payload: bytes) -> None:
        self._bits = "".join(f"{byte:08b}" for byte in payload.replace(b"\0\0\3", b"\0\0"))

    def fixed(self, count: int) -> int:
        field, self._bits = self._bits[:count], self._bits[count:]
        return int(field, 2)

    def exp_golomb(self) -> int:
        return self.fixed(2 * self._bits.index("1") + 1) - 1


class Bitstream:
    """Checks the packets of one "h264" or "hevc" stream, whose header is `extradata`. Give every packet, in order."""

    def __init__(self, codec: str, extradata: bytes | None) -> None:
        self._is_h264 = codec == "h264"
        self._frame_num_bits = 0
        self._expected_frame_nums: set[int] = set()
        # MP4 and Matroska put a length before each unit. The other containers put a start code.
        header, length_at = extradata or b"", 4 if self._is_h264 else 21
        has_lengths = len(header) > length_at + 1 and header[0] == 1
        self._length_bytes = (header[length_at] & 3) + 1 if has_lengths else 0
        self.follows_a_loss([header[_AVC_HEADER_BYTES:]] if has_lengths else self.units(header))

    def units(self, packet: bytes) -> list[bytes]:
        """The NAL units of a packet."""
        if not self._length_bytes:
            return [unit for unit in packet.split(b"\0\0\1")[1:] if unit]
        units, position = [], 0
        while position < len(packet):
            start = position + self._length_bytes
            position = start + int.from_bytes(packet[position:start])
            units.append(packet[start:position])
        return [unit for unit in units if unit]

    def is_partly_zeroed(self, units: list[bytes]) -> bool:
        """Whether a packet's picture data holds three zero bytes in a row, which both standards forbid."""
        return any(self._is_slice(unit) and _ZEROS.search(unit) for unit in units)

    def is_disposable(self, units: list[bytes]) -> bool:
        """Whether no other frame refers to this packet. HEVC's packets do not say so reliably."""
        return self._is_h264 and not any(map(_is_reference, units))

    def follows_a_loss(self, units: list[bytes], *, is_key: bool = False, may_be_field: bool = False) -> bool:
        """Whether a reference frame is missing before this packet. HEVC's decoder reports that itself."""
        for unit in filter(None, units) if self._is_h264 else ():
            # A header that makes no sense is left for the decoder to report.
            with suppress(ValueError):
                if unit[0] & 31 == _SEQUENCE_PARAMETERS:
                    self._frame_num_bits = _frame_num_bits(_Bits(unit[1:_PARAMETER_BYTES]))
                elif self._is_slice(unit):
                    return self._frame_num_jumps(unit, is_key, may_be_field)
        return False

    def _is_slice(self, unit: bytes) -> bool:
        return unit[0] & 31 in (_SLICE, _IDR_SLICE) if self._is_h264 else unit[0] >> 1 < _HEVC_SLICE_TYPES

    def _frame_num_jumps(self, unit: bytes, is_key: bool, may_be_field: bool) -> bool:
        bits = _Bits(unit[1:_SLICE_HEADER_BYTES])
        _first_macroblock, _slice_type, _picture_parameters = (bits.exp_golomb() for _ in range(3))
        frame_num, expected = bits.fixed(self._frame_num_bits), self._expected_frame_nums
        self._expected_frame_nums = {(frame_num + _is_reference(unit)) % 2**self._frame_num_bits}
        if may_be_field:  # The two fields of an interlaced frame share a number.
            self._expected_frame_nums.add(frame_num)
        if is_key:  # A key frame may start the count again.
            self._expected_frame_nums.add(1)
        return bool(expected) and frame_num not in expected and unit[0] & 31 != _IDR_SLICE


def _is_reference(unit: bytes) -> bool:
    return unit[0] >> 5 > 0


def _frame_num_bits(bits: _Bits) -> int:
    """The length of `frame_num`, from the sequence parameters."""
    profile, _constraints_and_level, _number = bits.fixed(8), bits.fixed(16), bits.exp_golomb()
    if profile in _PROFILES_WITH_CHROMA_FORMAT:
        is_444 = bits.exp_golomb() == 3
        _has_colour_planes = is_444 and bits.fixed(1)
        _luma_depth, _chroma_depth, _is_lossless = bits.exp_golomb(), bits.exp_golomb(), bits.fixed(1)
        scaling_lists = (12 if is_444 else 8) if bits.fixed(1) else 0
        for index in range(scaling_lists):
            if bits.fixed(1):
                _skip_scaling_list(bits, 16 if index < 6 else 64)
    if (length := bits.exp_golomb() + 4) > 16:
        raise ValueError("the sequence parameters are out of range")
    return length


def _skip_scaling_list(bits: _Bits, length: int) -> None:
    scale = 8
    for _ in range(length):
        code = bits.exp_golomb()
        scale = (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256
        if scale == 0:
            return
