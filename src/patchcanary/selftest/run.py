"""The selftest from start to end: watch the clip as it is, attack it, and write the report."""

import heapq
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, zip_longest
from pathlib import Path
from statistics import mean
from typing import Any, Literal

import numpy as np

from patchcanary.attacks.footage.clips import Condition, attack_walk
from patchcanary.attacks.footage.walks import Walk, crossing, in_stretches, passages_in
from patchcanary.attacks.patch_files import shipped_patches, starting_patch
from patchcanary.attacks.reusable.training import Preset, train_patch
from patchcanary.bench.camera.clips import clip_picture
from patchcanary.bench.plan import as_text
from patchcanary.bench.report.figures import FALSE_ALARM, Picture, sample
from patchcanary.bench.results import render, sentences
from patchcanary.bench.statistics import most_per_hour
from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.files import write_atomically
from patchcanary.core.progress import Progress, no_progress
from patchcanary.core.wording import clip_time, counted
from patchcanary.gradients.loop import Budget, Run
from patchcanary.guard.guard import Guard
from patchcanary.media.sources import spread, timed_frames
from patchcanary.media.video import video_seconds
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels, paste, shape_of, shrink
from patchcanary.protocol.playback import FPS, new_camera, play_attacked
from patchcanary.protocol.trials import Victim
from patchcanary.selftest.pedestrian import draw_pedestrian
from patchcanary.selftest.results import ENOUGH_SECONDS, HEIGHT_STEPS, Attempt, Results, decide, tallies
from patchcanary.watch.feed import Visibility

PAGE, DATA = "report.html", "selftest.json"
_WATCHING_SHARE, _LEAST_ATTACKING_SHARE = 0.25, 0.6
"""The shares of the time for watching and for attacking. The attacks also get any time that the watching leaves."""
_STRETCHES_KEPT = 5
_LONGEST_SIDE = 1280
"""Attacks are staged on frames no larger than this, or than the detector's input, to bound time and memory."""

TRAINED = "trained here"
_DRAWN_HEIGHTS = (0.7, *HEIGHT_STEPS[1:-1])
_ROUNDS_OF_DRAWN, _MOST_REAL = 5, 15
_FIRST_WEARERS = 4
"""This many of the largest wearers are attacked first. A patch is trained if more of them stay seen than hidden."""
_FOLLOWING_ENDS, _FIRST_WEARERS_END, _TRAINING_SHARE, _MOST_STEPS = 0.15, 0.35, 0.35, 3000
"""The limits of the stages, as shares of the attacker's time, and the most steps for training a patch."""
_GREY_CHROMA = 2
"""Footage whose channels differ by less than this on average is a camera's night picture."""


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
    page = render("selftest/report.html.jinja", **dict(results), answers=answers(results), pictures=pictures)
    write_atomically(out / PAGE, page.encode())
    return results


def answers(results: Results) -> list[str]:
    """The four figures in words, each as `Question: figure. Detail`."""
    return sentences("selftest/answers.jinja", **dict(results), clip_time=clip_time)


class _CleanWatch:
    """Runs the guard on the clip with no attack. `heights` has the tallest protected object's height in each frame."""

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


class Attacker:
    """Attacks wearers by the camera protocol for about this many `seconds`, and plays what works to the guard."""

    def __init__(self, guard: Guard, seconds: float, progress: Progress) -> None:
        self.guard, self.detector, self.seconds, self.progress = guard, guard.detector, seconds, progress
        self.attempts: dict[int, Attempt] = {}
        """The last attempt on each wearer, by their number."""
        self.pictures: list[Picture] = []
        self.seconds_per_check: list[float] = []
        self.training: Literal["not needed", "done", "not possible"] = "not needed"
        self.notes: list[str] = []
        self._seed, self._started, self._patches = guard.seed or 0, time.monotonic(), shipped_patches()
        own = self.detector.name.partition(".")[0].casefold()
        self._penalties = Counter(name for name in self._patches if not name.startswith(f"{own}-"))
        """The patch with the lowest penalty is tried first. Each use adds 1, or 2 if it fails, so good ones rotate."""

    def run(self, stretches: Sequence[list[Pixels]]) -> None:
        """Attack every wearer that there is time for. The stretches of the clip come with the busiest first."""
        # Real and drawn wearers take turns, so that both are tried however soon the time runs out.
        walks = [walk for pair in zip_longest(self._real(stretches), self._drawn(stretches)) for walk in pair if walk]
        largest = sorted(enumerate(walks[: 2 * _FIRST_WEARERS]), key=lambda numbered: -numbered[1].height)
        self._attack_all(largest[:_FIRST_WEARERS], _FIRST_WEARERS_END)
        outcomes = Counter(attempt.outcome for attempt in self.attempts.values())
        if outcomes["seen"] > outcomes["hidden"]:
            self._train([walk for _, walk in largest])
        done = [
            number for number, attempt in self.attempts.items() if attempt.outcome != "seen" or self.training != "done"
        ]
        self._attack_all(((number, walk) for number, walk in enumerate(walks) if number not in done), 1)

    @property
    def _spent(self) -> float:
        return (time.monotonic() - self._started) / self.seconds

    def _real(self, stretches: Sequence[list[Pixels]]) -> list[Walk]:
        """The protected objects that the detector follows for 2.5 seconds or more, tallest first."""
        walks: list[Walk] = []
        for number, frames in enumerate(stretches):
            self.progress("Following the clip's own objects", number / len(stretches))
            walks += [passage.walk_in(frames) for passage in passages_in(frames, self.detector, self.guard.protected)]
            if self._spent > _FOLLOWING_ENDS:
                break
        return sorted((walk for walk in walks if len(walk.in_view) >= FPS), key=lambda walk: -walk.height)[:_MOST_REAL]

    def _drawn(self, stretches: Sequence[list[Pixels]]) -> list[Walk]:
        """Rounds of walkers who cross the emptiest scenes, each round from large to small, if people are protected."""
        names, rng = self.detector.class_names, np.random.default_rng(self._seed)
        people = [
            class_id for class_id in self.guard.protected if names[class_id].casefold() in ("person", "pedestrian")
        ]
        return [
            crossing(scene, draw_pedestrian(rng), rng.uniform(least, most) * len(scene[0]), people[0], rng)
            for scene in (stretches[-1 - turn % len(stretches)] for turn in range(_ROUNDS_OF_DRAWN if people else 0))
            for most, least in pairwise(_DRAWN_HEIGHTS)
        ]

    def _attack_all(self, wearers: Iterable[tuple[int, Walk]], until: float) -> None:
        """Attack at least one of the numbered wearers, and more until this share of the time is spent."""
        for number, walk in wearers:
            self.progress("Attacking", min(self._spent, 1))
            self.attempts[number] = self._attack(walk, self._seed + number, until)
            if self._spent > until:
                return

    def _attack(self, walk: Walk, seed: int, until: float) -> Attempt:
        """Try one patch after another, until one hides the wearer or a grey card does."""
        first = walk.frames[0]
        height = round(min(walk.height * max(first.shape[:2]) / len(first), 1), 3)
        attempt = Attempt(wearer="drawn" if walk.cutout else "real", height=height)
        # A camera that sees no colours would not see the patch's.
        condition: Condition = "night" if np.ptp(first[::8, ::8], axis=2).mean() < _GREY_CHROMA else "near"
        for name in sorted(self._patches, key=lambda name: (name != TRAINED, self._penalties[name])):
            attempt.outcome, clip = attack_walk(
                walk, self._patches[name], self.detector, condition=condition, seed=seed
            )
            self._penalties[name] += 2 if attempt.outcome == "seen" else 1
            if clip:
                frames, started = clip.frames, time.monotonic()
                result = play_attacked(self.guard, self.detector, frames, clip.truth)
                self.seconds_per_check.append((time.monotonic() - started) / len(frames))
                attempt.patch, attempt.caught = name, result.caught
                attempt.delay = result.delay and round(result.delay, 2)
                caption = "A drawn walker" if walk.cutout else "From your clip"
                self.pictures.append(clip_picture(frames, clip.truth, result, caption))
            if attempt.outcome != "seen" or self._spent > until:
                break
        return attempt

    def _train(self, walks: Sequence[Walk]) -> None:
        victims = []
        stills = [(walk, number) for walk in walks for number in spread(walk.in_view, 2)]
        for walk, number in stills:
            pixels, box = walk.frames[number], np.asarray(walk.boxes[number], np.float32)
            scene = self.detector.look(paste(pixels, walk.cutout.picture, box) if walk.cutout else pixels)
            victims.append(Victim(scene, scene.from_source(box), walk.class_id))
        budget = Budget(_TRAINING_SHARE * self.seconds, _MOST_STEPS)
        run = Run("Training an attack", budget, self._seed, progress=self.progress)
        try:
            attack = Preset(seed=self._seed).against(self.detector, self.guard.protected, starting_patch())
            self._patches[TRAINED], self.training = train_patch(attack, victims, run), "done"
        except PatchcanaryError as error:  # The model may have no gradients.
            self.training = "not possible"
            self.notes.append(f"An attack could not be trained: {first_line(error)}.")
