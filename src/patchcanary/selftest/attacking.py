"""Attacking the clip's own objects and drawn walkers, with the shipped patches or else with one trained here."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise, zip_longest
from typing import Literal

import numpy as np

from patchcanary.attacks.footage.clips import Condition, attack_walk
from patchcanary.attacks.footage.walks import Walk, crossing
from patchcanary.attacks.footage.wearers import passages_in
from patchcanary.attacks.patch_files import shipped_patches, starting_patch
from patchcanary.attacks.reusable.presets import Preset
from patchcanary.attacks.reusable.training import train_patch
from patchcanary.bench.camera.clips import clip_picture
from patchcanary.bench.report.pictures import Picture
from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.progress import Progress
from patchcanary.gradients.loop import Budget, Run
from patchcanary.guard.guard import Guard
from patchcanary.media.sources import spread
from patchcanary.ops.pixels import Pixels, paste
from patchcanary.protocol.playback import FPS, play_attacked
from patchcanary.protocol.victims import Victim
from patchcanary.selftest.pedestrian import draw_pedestrian
from patchcanary.selftest.results import HEIGHT_STEPS, Attempt

TRAINED = "trained here"
_DRAWN_HEIGHTS = (0.7, *HEIGHT_STEPS[1:-1])
_ROUNDS_OF_DRAWN, _MOST_REAL = 5, 15
_FIRST_WEARERS = 4
"""The shipped patches fool a detector if they hide half of this many, the largest."""
_FOLLOWING_ENDS, _FIRST_WEARERS_END, _TRAINING_SHARE, _MOST_STEPS = 0.15, 0.35, 0.35, 3000
"""The stages' limits, as shares of the time."""
_GREY_CHROMA = 2
"""Footage whose channels differ by less than this on average is a camera's night picture."""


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
        """Patches are tried from the lowest penalty on. A failure adds most, so those that work take turns."""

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
                self.pictures.append(
                    clip_picture(frames, clip.truth, result, "A drawn walker" if walk.cutout else "From your clip")
                )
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
        run = Run(
            "Training an attack",
            Budget(_TRAINING_SHARE * self.seconds, _MOST_STEPS),
            self._seed,
            progress=self.progress,
        )
        try:
            attack = Preset(seed=self._seed).against(self.detector, self.guard.protected, starting_patch())
            self._patches[TRAINED], self.training = train_patch(attack, victims, run), "done"
        except PatchcanaryError as error:  # The model may have no gradients.
            self.training = "not possible"
            self.notes.append(f"An attack could not be trained: {first_line(error)}.")
