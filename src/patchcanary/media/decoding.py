"""Decodes the packets of a file or a live stream into frames that say whether they are damaged.

A decoder conceals damage and goes on, and every frame that is predicted from a damaged one inherits the smear, which
may be where the attacker stood. So damage lasts until the next key frame.
"""

from collections import deque
from dataclasses import dataclass

import av
import numpy as np
from av.codec.context import Flags
from av.video.reformatter import Colorspace

from patchcanary.core.errors import BadImageError
from patchcanary.media.bitstream import Bitstream
from patchcanary.media.images import check_size, to_eight_bits
from patchcanary.ops.pixels import Pixels

_UNTIMED_STEP = 1 / 25
"""The seconds between two frames whose timestamps do not tell. FFmpeg assumes the same rate."""
DAMAGED = "the frame is damaged"
_AFTER_DAMAGE = "the frame is damaged: it builds on one that is damaged or missing"
_AFTER_GAP = "the frame may be damaged: it builds on frames that the timestamps show to be missing"
_MOST_PACKETS_HELD_BACK = 34
"""A decoder holds a frame back for at most 16 others, which may come as two fields each."""
# Colour matrices, by their number in ITU-T H.273, that FFmpeg does not convert. Each is replaced by a close
# relative: 3 is reserved and means nothing, and the rest are variants of BT.2020.
_CLOSEST_MATRIX = {3: Colorspace.ITU601, 10: Colorspace.BT2020, 12: Colorspace.BT2020, 13: Colorspace.BT2020}


class Clock:
    """The `seconds` since a source's first frame. They increase even if its timestamps repeat, wrap or restart.

    >>> clock = Clock()
    >>> [round(clock.advance(timestamp), 2) for timestamp in (70.0, 70.5, 3.0, None, 4.0, 5.0)]
    [0.0, 0.5, 0.54, 0.58, 0.62, 1.62]
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._previous: float | None = None
        self._has_started = False

    def advance(self, timestamp: float | None) -> float:
        """Move on to the next frame, given its own timestamp in seconds, and return `seconds`."""
        step = 0.0 if timestamp is None or self._previous is None else timestamp - self._previous
        if self._has_started:
            self.seconds += step if step > 0 else _UNTIMED_STEP
        self._previous, self._has_started = timestamp, True
        return self.seconds


@dataclass(frozen=True)
class VideoFrame:
    """One frame, not yet converted to RGB. `damage` says why it is not whole."""

    index: int
    time: float | None
    """The frame's own timestamp, in seconds."""
    position: float
    """The seconds since the first frame. They go on where timestamps wrap or restart."""
    damage: str | None = None
    decoded: av.VideoFrame | None = None
    sample_aspect: av.AVRational | None = None
    """A stored pixel's width over its height. It is 0 or None if the video does not say."""

    def pixels(self) -> Pixels:
        """(H, W, 3) RGB as a player shows it: with square pixels, and turned or mirrored as the file says.

        Raises `BadImageError` if the frame is damaged or too large, or if its colours cannot be converted.
        """
        if self.damage or (frame := self.decoded) is None:
            raise BadImageError(self.damage or DAMAGED)
        # The squeezed side is stretched, so that no detail is lost.
        aspect = float(self.sample_aspect or 1)
        width = round(frame.width * max(aspect, 1))
        height = round(frame.height / min(aspect, 1))
        check_size(height, width)
        try:
            pixels = _to_rgb(frame, height, width)
        except av.FFmpegError as error:
            raise BadImageError(
                f"its colours ({frame.format.name}, colour matrix {frame.colorspace}) cannot be converted to RGB "
                f"({error.strerror}): record it as BT.709"
            ) from error
        return np.ascontiguousarray(_oriented(pixels, frame))


@dataclass
class _Packet:
    """What is known of a packet that went into the decoder."""

    number: int
    time: float | None
    is_key: bool
    is_shown: bool
    """False for the packets that are skipped, and those that an edit list cuts off."""
    sample_aspect: av.AVRational | None = None
    damage: str | None = None
    has_frame: bool = False
    is_settled: bool = False
    """All packets before it are accounted for, so `damage` is final."""

    def seconds_until(self, other: "_Packet") -> float:
        return 0 if self.time is None or other.time is None else other.time - self.time

    def is_before(self, other: "_Packet") -> bool:
        return self.seconds_until(other) > 0


class Decoder:
    """Decodes one video stream. Make it before the first packet is decoded.

    H.264 and HEVC show a lost frame in their own numbering. With other codecs only the timestamps can: give
    `frame_step`, the ticks from one packet to the next, if the stream is known to keep a steady rate.

    A frame that no other refers to is not decoded if a frame that is decoded follows within `skip_seconds`.
    """

    def __init__(self, stream: av.VideoStream, frame_step: float | None = None, skip_seconds: float = 0) -> None:
        context = stream.codec_context
        if context is None:
            raise BadImageError("the video's codec cannot be decoded: save it as H.264")
        check_size(context.height, context.width)
        # Otherwise frames that lack a reference are dropped silently.
        context.flags |= Flags.output_corrupt
        if context.name == "h264":
            context.thread_count = 1  # With more threads, FFmpeg does not look for missing parts of a frame.
        else:
            context.options = {"err_detect": "crccheck+explode"}
        self._stream = stream
        self._bitstream = Bitstream(context.name, context.extradata) if context.name in ("h264", "hevc") else None
        self._frame_step = None if self._bitstream else frame_step
        self._skip_seconds, self._skipped_times = skip_seconds, list[float]()
        self._was_flagged = self._is_progressive = False
        self._clock, self._index = Clock(), -1
        # The container's aspect ratio overrides the codec's, which may change along the stream.
        is_overridden = stream.sample_aspect_ratio != context.sample_aspect_ratio
        self._container_aspect = stream.sample_aspect_ratio if is_overridden else None

        self._recent: deque[_Packet] = deque(maxlen=2 * _MOST_PACKETS_HELD_BACK)
        self._unsettled: deque[_Packet] = deque()
        self._output: list[tuple[_Packet, av.VideoFrame | None]] = []
        self._last_tick: int | None = None
        self._last_key: _Packet | None = None
        self._damage: str | None = _AFTER_DAMAGE  # Nothing is whole before the first key frame.
        self._damage_before_key: str | None = None

    def decode(self, packet: av.Packet, *, lost_data: bool | None = None) -> list[VideoFrame]:
        """The frames that are ready, in the order shown. The empty packet that ends `demux` gives the rest.

        Bad data does not raise: a packet that cannot be decoded gives a frame with `damage`. `lost_data` takes the
        place of the packet's own `is_corrupt`, for a caller who knows better.
        """
        is_end = packet.size == 0 and packet.pts is None and packet.dts is None
        if packet.size:
            units = self._bitstream.units(bytes(packet)) if self._bitstream else []
            noted = self._note(packet, units, is_flagged=packet.is_corrupt if lost_data is None else lost_data)
            if noted.time is not None and self._can_skip(noted, units):
                noted.is_shown = False
                self._skipped_times.append(noted.time)
            else:
                self._send(packet)
        elif is_end and self._recent:
            self._send(packet)
        while self._unsettled and (is_end or self._is_accounted_for(self._unsettled[0])):
            self._settle(self._unsettled.popleft())
        ready = []
        while self._output and self._output[0][0].is_settled:
            ready.append(self._numbered(*self._output.pop(0)))
        return ready

    def _numbered(self, source: _Packet, frame: av.VideoFrame | None) -> VideoFrame:
        """The next frame to show. The skipped frames before it count towards its index."""
        still_ahead = [time for time in self._skipped_times if source.time is None or time > source.time]
        self._index += 1 + len(self._skipped_times) - len(still_ahead)
        self._skipped_times, position = still_ahead, self._clock.advance(source.time)
        return VideoFrame(self._index, source.time, position, source.damage, frame, source.sample_aspect)

    def _can_skip(self, packet: _Packet, units: list[bytes]) -> bool:
        # The packets of interlaced video may be single fields, which must be neither parted nor counted as frames.
        is_plain = self._is_progressive and packet.is_shown and not packet.damage
        if not (is_plain and self._bitstream and self._bitstream.is_disposable(units)):
            return False
        return any(other.is_shown and 0 < packet.seconds_until(other) <= self._skip_seconds for other in self._recent)

    def _note(self, packet: av.Packet, units: list[bytes], is_flagged: bool) -> _Packet:
        number = self._recent[-1].number + 1 if self._recent else 0
        time = None if packet.pts is None else float(packet.pts * packet.time_base)
        noted = _Packet(number, time, packet.is_keyframe, is_shown=not packet.is_discard)
        loss = self._loss_before(packet, units)
        if loss and noted.is_key:
            self._damage = self._damage or loss  # Only the frames that are shown before the key frame can suffer.
        elif loss:
            noted.damage = loss
        # FFmpeg may flag the packet before the one that lost data.
        if is_flagged or self._was_flagged or (self._bitstream and self._bitstream.is_partly_zeroed(units)):
            noted.damage = DAMAGED
        self._was_flagged = is_flagged
        self._recent.append(noted)
        self._unsettled.append(noted)
        return noted

    def _loss_before(self, packet: av.Packet, units: list[bytes]) -> str | None:
        is_key, may_be_field = packet.is_keyframe, not self._is_progressive
        if self._bitstream and self._bitstream.follows_a_loss(units, is_key=is_key, may_be_field=may_be_field):
            return _AFTER_DAMAGE
        previous, self._last_tick = self._last_tick, packet.dts
        if self._frame_step and previous is not None and packet.dts is not None:
            return _AFTER_GAP if packet.dts - previous > 1.5 * self._frame_step else None
        return None

    def _send(self, packet: av.Packet) -> None:
        newest = self._recent[-1]
        # Frames come out in another order, with the timestamp of their packet. Real timestamps may be missing or
        # repeat, so the packet's number stands in.
        timestamp = packet.pts
        packet.pts = newest.number if packet.size else None
        try:
            frames = self._stream.decode(packet)
        except av.FFmpegError:
            newest.damage, frames = DAMAGED, []
        finally:
            packet.pts = timestamp
        newest.sample_aspect = self._container_aspect or self._stream.codec_context.sample_aspect_ratio
        for frame in frames:
            source = next((sent for sent in reversed(self._recent) if sent.number == frame.pts), newest)
            source.has_frame, self._is_progressive = True, not frame.interlaced_frame
            source.is_key |= frame.key_frame
            if frame.is_corrupt:
                source.damage = DAMAGED
            self._output.append((source, frame))

    def _is_accounted_for(self, packet: _Packet) -> bool:
        """Whether the packet's frame has come out, or never will."""
        if packet.has_frame or not packet.is_shown or len(self._unsettled) > _MOST_PACKETS_HELD_BACK:
            return True
        return any(packet.is_before(source) and packet.number < source.number for source, _ in self._output)

    def _settle(self, packet: _Packet) -> None:
        """Decide whether a packet inherits damage from earlier ones. Packets must come in the order of decoding."""
        if packet.is_key:
            self._last_key, self._damage_before_key, self._damage = packet, self._damage, None
        # Frames that follow a key frame but are shown before it build on the frames before it too.
        is_leading = self._last_key is not None and packet.is_before(self._last_key)
        if is_leading and self._damage_before_key:
            packet.damage = self._damage_before_key
        elif packet.damage:
            self._damage = _AFTER_GAP if packet.damage == _AFTER_GAP else _AFTER_DAMAGE
        else:
            packet.damage = self._damage
        packet.is_settled = True
        # A whole packet may have no frame of its own, such as a second field. A damaged one must be reported.
        if packet.damage and packet.is_shown and not packet.has_frame:
            is_later = [packet.is_before(other) or not other.is_settled for other, _ in self._output]
            self._output.insert([*is_later, True].index(True), (packet, None))


def _to_rgb(frame: av.VideoFrame, height: int, width: int) -> Pixels:
    # Thermal and industrial cameras fill only a part of 16 bits, as they do in still pictures.
    is_grey_or_rgb = frame.format.is_rgb or len(frame.format.components) == 1
    is_deep = is_grey_or_rgb and frame.format.components[0].bits > 8
    matrix = _CLOSEST_MATRIX.get(frame.colorspace)
    if is_deep and not frame.format.is_rgb:
        grey = frame.to_ndarray(width=width, height=height, format="gray16le")
        return to_eight_bits(grey)[..., None].repeat(3, axis=2)
    rgb_format = "rgb48le" if is_deep else "rgb24"
    return to_eight_bits(frame.reformat(width, height, rgb_format, matrix, matrix).to_ndarray())


def _oriented(pixels: Pixels, frame: av.VideoFrame) -> Pixels:
    """The pixels after the display matrix. `frame.rotation` would read a mirror as half a turn."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return pixels
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)
    (x_to_x, x_to_y), (y_to_x, y_to_y) = matrix[:2, :2].tolist()
    across, down = x_to_x, y_to_y
    if abs(x_to_y) + abs(y_to_x) > abs(x_to_x) + abs(y_to_y):
        pixels = pixels.swapaxes(0, 1)
        across, down = y_to_x, x_to_y
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
