"""Small video files, whole and damaged."""

from fractions import Fraction

import av
import numpy as np

_QUIET = {"libx265": {"x265-params": "log-level=none:keyint=10:min-keyint=10:scenecut=0:pools=none"}}


def write_video(path, frames, times_ms=None, *, codec="mpeg4", options=None, muxing=None, format=None, prepare=None):
    """Ten frames a second unless `times_ms` says otherwise, with a key frame every ten. `prepare` gets the stream."""
    with av.open(str(path), "w", format, options=muxing) as container:
        own = {"b": "4M", "g": "10", "sc_threshold": "1000000000" if codec == "mpeg4" else "0", "threads": "1"}
        stream = container.add_stream(codec, rate=10, options=own | _QUIET.get(codec, {}) | (options or {}))
        stream.height, stream.width = frames[0].shape[:2]
        stream.codec_context.time_base = Fraction(1, 10 if times_ms is None else 1000)
        if prepare:
            prepare(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="gray16le" if pixels.ndim == 2 else "rgb24")
            frame.pts, frame.time_base = index if times_ms is None else times_ms[index], stream.codec_context.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def moving(photo, count):
    return [np.roll(photo, 3 * index, 1) for index in range(count)]


def with_packet_changed(whole, path, number, change):
    """A copy in which `change` has turned one packet's bytes into others, or into None to lose it."""
    with av.open(str(whole)) as source, av.open(str(path), "w") as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        for index, packet in enumerate(source.demux()):
            content = change(bytes(packet)) if index == number else bytes(packet)
            if content:
                changed = av.Packet(content)
                changed.pts, changed.dts, changed.time_base = packet.pts, packet.dts, packet.time_base
                changed.stream, changed.is_keyframe, changed.duration = stream, packet.is_keyframe, packet.duration
                out.mux(changed)
    return path
