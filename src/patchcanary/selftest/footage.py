"""The user's clip as it is: false incidents, the cost of watching it, and where its people are."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from patchcanary.attacks.footage.clips import in_stretches
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.progress import Progress
from patchcanary.core.verdict import ALARM_COLOUR
from patchcanary.guard.guard import Guard
from patchcanary.media.clips import timed_frames
from patchcanary.media.video import video_seconds
from patchcanary.ops.drawing import Mark
from patchcanary.ops.pixels import Pixels, Shape, shape_of, shrink
from patchcanary.protocol.playback import FPS, Incident, most_per_hour, play
from patchcanary.protocol.victims import victims_in
from patchcanary.selftest.pictures import thumbnail
from patchcanary.selftest.results import ENOUGH_MINUTES, Clean, FalseIncident
from patchcanary.selftest.timing import Deadline

_STRETCHES_KEPT = 5
_LONGEST_SIDE = 1280
"""Attacks are staged on frames no larger than this, or than the detector's input, to bound time and memory."""
_PICTURED_INCIDENTS = 6


@dataclass
class Footage:
    """A video at `FPS` frames a second. `errors` has the cause for each damaged frame, which is passed over."""

    path: Path
    errors: list[str] = field(default_factory=list)

    def frames(self) -> Iterator[tuple[Pixels, float]]:
        """Each (H, W, 3) frame from the start, with its seconds since the first."""
        self.errors = []
        return timed_frames(self.path, FPS, on_damage=self.errors.append)

    def first_frame(self) -> Pixels:
        """Raises if no frame can be read."""
        for pixels, _ in self.frames():
            return pixels
        raise PatchcanaryError(f"{self.path}: {self.errors[-1]}")


@dataclass(frozen=True)
class Watched:
    """What watching the clip gave. `seconds_per_check` includes decoding."""

    clean: Clean
    shape: Shape
    seconds_per_check: float


@dataclass(frozen=True)
class Stretch:
    """Up to six seconds of the clip. `tallest` is the height of the tallest protected object halfway, or 0."""

    frames: list[Pixels]
    tallest: float


def watch_clip(guard: Guard, footage: Footage, seconds: float, progress: Progress) -> Watched:
    """Show the clip to a monitor. After `seconds`, it stops once the machine is behind the clip's own time."""
    first = footage.first_frame()
    guard(first)  # A runtime's first pass is slow, and a camera pays for it only once.
    length, deadline = video_seconds(footage.path), Deadline(seconds)
    count, is_whole = 0, True

    def frames() -> Iterator[tuple[Pixels, float]]:
        nonlocal count, is_whole
        for pixels, time in footage.frames():
            if count >= FPS and deadline.elapsed > max(seconds, time):
                is_whole = False
                return
            progress("Watching the clip as it is", min(time / length, 1) if length else deadline.spent)
            count += 1
            yield pixels, time

    playback = play(guard, frames())
    seconds_per_check, watched = deadline.elapsed / count, playback.seconds + 1 / FPS
    clean = Clean(
        seconds=round(watched, 2),
        is_whole_clip=is_whole,
        damaged_frames=len(footage.errors),
        false_incidents=_with_pictures(playback.incidents, footage),
        most_per_hour=round(most_per_hour(len(playback.incidents), watched), 1),
        too_few=watched < 60 * ENOUGH_MINUTES,
    )
    return Watched(clean, shape_of(first), seconds_per_check)


def _with_pictures(incidents: Sequence[Incident], footage: Footage) -> list[FalseIncident]:
    pictured, pictures = incidents[:_PICTURED_INCIDENTS], {}
    last = pictured[-1].frame if pictured else -1
    for number, (pixels, _) in zip(range(last + 1), footage.frames(), strict=False):
        for it in pictured:
            if it.frame == number:
                pictures[it] = thumbnail(pixels, [Mark(it.box, "false incident", ALARM_COLOUR)])
    return [
        FalseIncident(time=round(it.time, 2), box=it.box, cause=it.cause, picture=pictures.get(it)) for it in incidents
    ]


def best_stretches(guard: Guard, footage: Footage, deadline: Deadline, progress: Progress) -> list[Stretch]:
    """The few pieces of the clip with the tallest protected objects, tallest first."""
    side = max(_LONGEST_SIDE, guard.detector.size)
    frames = (shrink(pixels, side) if max(shape_of(pixels)) > side else pixels for pixels, _ in footage.frames())

    def tallest_in(stretch: list[Pixels]) -> float:
        progress("Looking for people", deadline.spent)
        scene = guard.detector.look(stretch[len(stretch) // 2])
        return max((it.box[3] - it.box[1] for it in victims_in(scene, guard.protected, min_height=0)), default=0)

    numbered = takewhile(lambda it: it[0] == 0 or deadline.left > 0, enumerate(in_stretches(frames)))
    measured = (Stretch(stretch, tallest_in(stretch)) for _, stretch in numbered)
    return heapq.nlargest(_STRETCHES_KEPT, measured, key=lambda it: it.tallest)
