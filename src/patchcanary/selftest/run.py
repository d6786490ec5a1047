"""The selftest from start to end: watch the clip as it is, attack it, and write the report."""

import heapq
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

from patchcanary.attacks.footage.clips import in_stretches
from patchcanary.bench.material import as_text
from patchcanary.bench.report.formats import render, sentences
from patchcanary.bench.report.pictures import FALSE_ALARM, Picture, sample
from patchcanary.bench.statistics import most_per_hour
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.core.progress import Progress, no_progress
from patchcanary.core.wording import clip_time, counted
from patchcanary.guard.guard import Guard
from patchcanary.media.sources import timed_frames
from patchcanary.media.video import video_seconds
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels, shape_of, shrink
from patchcanary.protocol.playback import FPS, new_camera
from patchcanary.selftest.attacking import Attacker
from patchcanary.selftest.results import ENOUGH_SECONDS, Results, tallies
from patchcanary.selftest.verdict import decide
from patchcanary.watch.feed import Visibility

PAGE, DATA = "report.html", "selftest.json"
_WATCHING_SHARE, _LEAST_ATTACKING_SHARE = 0.25, 0.6
"""Shares of the time. The attacks also get what the watching leaves."""
_STRETCHES_KEPT = 5
_LONGEST_SIDE = 1280
"""Attacks are staged on frames no larger than this, or than the detector's input, to bound time and memory."""


def run_selftest(
    guard: Guard, clip: Path, out: Path, *, minutes: float = 3.5, progress: Progress = no_progress
) -> Results:
    """Test the guard on a video that holds no attack, and write `report.html` and `selftest.json` into `out`.

    It takes about `minutes`, and longer for a long clip, which is watched to its end if the machine keeps up with it.
    """
    seconds, started, detector, watch = 60 * minutes, time.monotonic(), guard.detector, _CleanWatch(guard)
    pieces = in_stretches(watch.frames(clip, _WATCHING_SHARE * seconds, progress))
    stretches = heapq.nlargest(_STRETCHES_KEPT, pieces, key=lambda frames: sum(watch.heights[-len(frames) :]))
    if not stretches:
        raise PatchcanaryError(f"{clip}: {watch.damage[-1]}")
    attacker = Attacker(guard, max(seconds - (time.monotonic() - started), _LEAST_ATTACKING_SHARE * seconds), progress)
    attacker.run(stretches)
    attempts, (height, width) = [*attacker.attempts.values()], watch.shape
    per_check = watch.seconds_spent / len(watch.heights)
    # The clip's own time includes decoding, so an attack is never taken to be cheaper.
    under_attack = max(mean(attacker.seconds_per_check), per_check) if attacker.seconds_per_check else None
    results = Results(
        setup={
            **{"clip": as_text(clip.name), "width": width, "height": height, "detector": detector.name},
            **{key: getattr(detector, key) for key in ("runtime", "device", "size", "confidence")},
            "protect": list(dict.fromkeys(detector.class_names[class_id] for class_id in guard.protected)),
            **{"checks": list(guard.checks), "calibrated": guard.calibrated},
        },
        **tallies(attempts, height),
        clean=watch.figures(),
        speed={
            **{"fps": FPS, "ms_per_check": round(1000 * per_check, 1), "cameras": round(1 / (FPS * per_check), 2)},
            "cameras_under_attack": under_attack and round(1 / (FPS * under_attack), 2),
        },
        training=attacker.training,
        notes=attacker.notes,
        attempts=attempts,
    )
    if watch.damage:
        results.notes.append(f"The clip is damaged: {counted(len(watch.damage), 'frame')} could not be used.")
    decide(results, watch.visibility.warnings())
    pictures = sample(attacker.pictures + watch.pictures, 4)
    write_atomically(out / DATA, results.model_dump_json(indent=1).encode())
    write_atomically(
        out / PAGE,
        render("selftest/report.html.jinja", **dict(results), answers=answers(results), pictures=pictures).encode(),
    )
    return results


def answers(results: Results) -> list[str]:
    """The four figures in words, each as `Question: figure. Detail`."""
    return sentences("selftest/answers.jinja", **dict(results), clip_time=clip_time)


class _CleanWatch:
    """The guard on the clip as it is. `heights` has the height of the tallest protected object in each frame so far."""

    def __init__(self, guard: Guard) -> None:
        self.guard, self.visibility, self.shape, self.is_whole = guard, Visibility(guard), (0, 0), True
        self.seconds_watched = self.seconds_spent = 0.0
        self.heights, self.damage = list[float](), list[str]()
        self.pictures, self._incidents = list[Picture](), list[Any]()

    def frames(self, clip: Path, seconds: float, progress: Progress) -> Iterator[Pixels]:
        """Each frame, once the guard has checked it. After `seconds`, it stops if the machine is behind the clip."""
        guard, length, side = self.guard, video_seconds(clip), max(_LONGEST_SIDE, self.guard.detector.size)
        respond, started = new_camera(guard, guard.detector), 0.0
        for number, (pixels, at) in enumerate(timed_frames(clip, FPS, on_damage=self.damage.append)):
            if not number:
                guard(pixels)  # A runtime's first pass is slow, and a camera pays for it only once.
                self.shape, started = shape_of(pixels), time.monotonic()
            if number >= FPS and self.seconds_spent > max(seconds, at):
                self.is_whole = False
                return
            response = respond(number, pixels, at)
            self.seconds_watched, self.seconds_spent = at + 1 / FPS, self.seconds_spent + time.monotonic() - started
            progress("Watching the clip as it is", min(at / length if length else self.seconds_spent / seconds, 1))
            self.visibility.add(found := response.verdict.detections)
            self.heights.append(float(geometry.sizes(found.only(guard.protected).boxes)[:, 1].max(initial=0)))
            for incident in response.incidents:
                self._incidents.append(incident.model_dump(exclude={"frame"}))
                boxes = geometry.stack([]), geometry.stack([incident.box])
                self.pictures.append(Picture.of(pixels, *boxes, FALSE_ALARM, f"At {clip_time(at)} in your clip"))
            yield shrink(pixels, side) if max(shape_of(pixels)) > side else pixels
            started = time.monotonic()

    def figures(self) -> dict[str, Any]:
        """The key `clean` of the results."""
        return {
            "seconds": round(self.seconds_watched, 2),
            "is_whole_clip": self.is_whole,
            "damaged_frames": len(self.damage),
            "false_incidents": self._incidents,
            "most_per_hour": round(most_per_hour(len(self._incidents), self.seconds_watched), 1),
            "too_few": self.seconds_watched < ENOUGH_SECONDS,
        }
