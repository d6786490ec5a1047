"""Short clips at a steady frame rate, as the camera protocol reads and writes them."""

import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import av

from patchcanary.core.errors import BadImageError
from patchcanary.media.h264 import H264Writer
from patchcanary.media.sources import Source, read_frames
from patchcanary.ops.pixels import Pixels


def timed_frames(
    path: Path, fps: float | None = None, *, on_damage: Callable[[str], None] | None = None
) -> Iterator[tuple[Pixels, float]]:
    """A video's frames, each with its seconds since the first: all of them, or about `fps` a second.

    A damaged frame raises, since a measurement on the rest would be of another video, unless `on_damage` takes its
    error.
    """
    for frame in read_frames(Source(path), fps):
        if frame.pixels is not None:
            yield frame.pixels, frame.position
        elif on_damage:
            on_damage(str(frame.error))
        else:
            raise BadImageError(f"{path}: {frame.error}")


def encode_h264(frames: Sequence[Pixels], fps: int) -> bytes:
    """The content of an MP4 file, compressed as a camera would. An odd last row or column is dropped."""
    height, width = (side // 2 * 2 for side in frames[0].shape[:2])
    content = io.BytesIO()
    with av.open(content, "w", "mp4") as file:
        writer = H264Writer(file, "camera", fps)
        for number, pixels in enumerate(frames):
            writer.add(pixels[:height, :width].copy(), number / fps)
        writer.finish()
    return content.getvalue()


def decode_h264(video: bytes) -> list[Pixels]:
    """The frames of a file that `encode_h264` made.

    >>> import numpy as np
    >>> [frame.shape for frame in decode_h264(encode_h264([np.zeros((33, 48, 3), np.uint8)] * 2, fps=6))]
    [(32, 48, 3), (32, 48, 3)]
    """
    with av.open(io.BytesIO(video), "r") as container:
        return [frame.to_ndarray(format="rgb24").astype("uint8") for frame in container.decode(video=0)]
