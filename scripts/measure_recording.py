"""Time `watch` on a folder of 1080p segments, and project the time for 8 hours of video.

    python scripts/measure_recording.py shop.mp4 --folder segments --detector yolov8n.pt --runtime openvino

The start of the video is encoded as a camera would: 1920 x 1080 at 25 frames a second, H.264 with no B-frames at
4 Mbit/s, with sensor noise. That needs ffmpeg, and is done once for each --folder. Loading the guard is not timed.
"""

import argparse
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from patchcanary.cli import main
from patchcanary.media.decoding import Decoder, VideoFrame
from patchcanary.watch.loop import Watch
from patchcanary.watch.outputs import Outputs

cpu_seconds: Counter[str] = Counter()


def make_segments(video: Path, folder: Path, seconds: float, count: int) -> None:
    """Fill `folder` with `count` copies of one segment."""
    folder.mkdir(parents=True)
    picture = ["-vf", "scale=1920:1080,fps=25,noise=c0s=4:c0f=t", "-pix_fmt", "yuv420p", "-an"]
    codec = ["-c:v", "libx264", "-preset", "superfast", "-bf", "0", "-g", "50", "-b:v", "4M"]
    first = folder / "part1.mp4"
    subprocess.run(["ffmpeg", "-v", "error", "-i", video, "-t", str(seconds), *picture, *codec, first], check=True)
    for number in range(2, count + 1):
        (folder / f"part{number}.mp4").hardlink_to(first)


def timed(method: Callable[..., Any], part: str) -> Callable[..., Any]:
    """The method, adding the CPU time of its thread to `part`."""

    def call(*arguments: Any, **options: Any) -> Any:
        started = time.thread_time()
        try:
            return method(*arguments, **options)
        finally:
            cpu_seconds[part] += time.thread_time() - started

    return call


def timed_run(watch: Watch, *arguments: Any, run: Callable[..., None] = Watch.run) -> None:
    """`Watch.run`, followed by the figures."""
    wall, cpu = time.perf_counter(), time.process_time()
    run(watch, *arguments)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    scale = 8 / watch.feeds[0].recording.seconds
    print(f"8 hours take {wall * scale:.2f} hours, and {cpu * scale:.2f} CPU-hours:")
    for part, seconds in (*cpu_seconds.items(), ("the monitor, and all else", cpu - cpu_seconds.total())):
        print(f"  {seconds * scale:.2f} {part}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video", type=Path)
    parser.add_argument("--folder", type=Path, required=True, help="where the segments are kept")
    parser.add_argument("--seconds", type=float, default=60, help="the length of a segment")
    parser.add_argument("--segments", type=int, default=3)
    options, watch_options = parser.parse_known_args()
    if not options.folder.exists():
        make_segments(options.video, options.folder, options.seconds, options.segments)
    Decoder.decode = timed(Decoder.decode, "decoding")
    VideoFrame.pixels = timed(VideoFrame.pixels, "conversion to RGB")
    Outputs.record_frame = timed(Outputs.record_frame, "frames kept for clips")
    Watch.run = timed_run
    with tempfile.TemporaryDirectory() as out, suppress(SystemExit):
        main(["watch", str(options.folder), "--camera", "shop", "--out", out, *watch_options])
