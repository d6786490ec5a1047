"""Attacking each wearer with the shipped patches, or else with one that is trained here."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from patchcanary.attacks.footage.clips import Clip, Condition, attack_walk
from patchcanary.attacks.footage.walks import Walk
from patchcanary.attacks.patch_files import shipped_patches, starting_patch
from patchcanary.attacks.reusable.presets import Preset
from patchcanary.attacks.reusable.training import train_patch
from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.progress import Progress
from patchcanary.gradients.loop import Budget, Run
from patchcanary.guard.guard import Guard
from patchcanary.media.photos import spread
from patchcanary.ops.pixels import Pixels, paste
from patchcanary.protocol.playback import play_attacked
from patchcanary.protocol.victims import Victim
from patchcanary.selftest.pictures import attack_picture
from patchcanary.selftest.results import Attempt
from patchcanary.selftest.timing import Deadline
from patchcanary.selftest.wearers import height_of

TRAINED = "trained here"
_FIRST_WEARERS = 4
"""The shipped patches fool a detector if they hide half of this many, the largest."""
_FIRST_SHARE, _TRAINING_SHARE, _MOST_STEPS = 0.2, 0.4, 3000
"""The most of the time that goes to those first wearers, and to training."""
_TRAINING_WEARERS, _STILLS_OF_EACH = 6, 2
_GREY_CHROMA = 2
"""Footage whose channels differ by less than this on average is a camera's night picture."""


@dataclass
class Attacker:
    """Tries wearers until the `deadline`. `attempts` has the last attempt on each, by their place in `walks`."""

    guard: Guard
    walks: Sequence[Walk]
    deadline: Deadline
    progress: Progress
    seed: int = 0
    attempts: dict[int, Attempt] = field(default_factory=dict)
    training: Literal["not needed", "done", "not possible"] = "not needed"
    notes: list[str] = field(default_factory=list)
    seconds_per_check: list[float] = field(default_factory=list)
    """The monitor's, in each attack that it was shown."""
    _longest_seconds: float = 0.0
    _patches: dict[str, Pixels] = field(default_factory=shipped_patches)
    _penalties: Counter[str] = field(default_factory=Counter)
    """Patches are tried from the lowest penalty on. Failing adds more than working, so those that work take turns."""

    def run(self) -> None:
        """Attack every wearer that there is time for."""
        numbers = range(len(self.walks))
        own = self.guard.detector.name.partition(".")[0].casefold()
        self._penalties.update(name for name in self._patches if not name.startswith(f"{own}-"))
        first = sorted(numbers[: 2 * _FIRST_WEARERS], key=lambda it: -height_of(self.walks[it]))[:_FIRST_WEARERS]
        self._attack_all(first, Deadline(_FIRST_SHARE * self.deadline.seconds), at_least_one=True)
        outcomes = Counter(it.outcome for it in self.attempts.values())
        if outcomes["seen"] > outcomes["hidden"]:
            self._train()
        failed = [number for number, it in self.attempts.items() if it.outcome == "seen" and self.training == "done"]
        untried = [number for number in numbers if number not in self.attempts]
        self._attack_all([*failed, *untried], self.deadline, at_least_one=bool(failed))

    def _attack_all(self, numbers: Sequence[int], deadline: Deadline, *, at_least_one: bool) -> None:
        for place, number in enumerate(numbers):
            must_tell, started = at_least_one and place == 0, time.monotonic()
            # With a slow detector one attack takes a minute, so none is begun that would run far past the end.
            if not must_tell and deadline.left <= self._longest_seconds / 2:
                return
            self.progress("Attacking", max(self.deadline.spent, len(self.attempts) / len(self.walks)))
            if attempt := self._attack(number, deadline, must_tell):
                self.attempts[number] = attempt
            self._longest_seconds = max(self._longest_seconds, time.monotonic() - started)

    def _attack(self, number: int, deadline: Deadline, must_tell: bool) -> Attempt | None:
        """None if the time ran out with patches still to try, unless one `must_tell` what those so far did."""
        walk, seed = self.walks[number], self.seed + number  # The seed says how the print hangs and how it is lit.
        wearer: Literal["real", "drawn"] = "drawn" if walk.cutout else "real"
        attempt = Attempt(wearer=wearer, height=round(height_of(walk), 3), outcome="seen")
        for tried, name in enumerate(sorted(self._patches, key=lambda it: (it != TRAINED, self._penalties[it]))):
            if tried and not deadline.left:
                return attempt if must_tell else None
            patch, condition = self._patches[name], _condition(walk)
            outcome, clip = attack_walk(walk, patch, self.guard.detector, condition=condition, seed=seed)
            self._penalties[name] += 2 if outcome == "seen" else 1
            if outcome != "seen":
                played = self._play(clip) | {"patch": name} if clip else {}
                return attempt.model_copy(update={"outcome": outcome} | played)
        return attempt

    def _play(self, clip: Clip) -> dict[str, object]:
        frames, started = clip.frames, time.monotonic()
        result = play_attacked(self.guard, frames, clip.truth)
        self.seconds_per_check.append((time.monotonic() - started) / len(frames))
        delay = None if result.delay is None else round(result.delay, 2)
        return {"caught": result.caught, "delay": delay, "picture": attack_picture(frames, clip.truth, result)}

    def _train(self) -> None:
        detector = self.guard.detector
        largest = sorted(self.walks, key=height_of, reverse=True)[:_TRAINING_WEARERS]
        budget = Deadline(_TRAINING_SHARE * self.deadline.seconds)
        victims = [self._victim(walk, number) for walk in largest for number in spread(walk.in_view, _STILLS_OF_EACH)]
        run = Run("Training an attack", Budget(budget.left, _MOST_STEPS), self.seed, progress=self.progress)
        try:
            attack = Preset(seed=self.seed).against(detector, self.guard.protected, starting_patch())
            self._patches[TRAINED] = train_patch(attack, victims, run)
            self.training = "done"
        except PatchcanaryError as error:  # Such as a model with no gradients.
            self.training = "not possible"
            self.notes.append(f"An attack could not be trained: {first_line(error)}.")

    def _victim(self, walk: Walk, number: int) -> Victim:
        pixels, box = walk.frames[number], np.asarray(walk.boxes[number], np.float32)
        scene = self.guard.detector.look(paste(pixels, walk.cutout.picture, box) if walk.cutout else pixels)
        return Victim(scene, scene.from_source(box), walk.class_id)


def _condition(walk: Walk) -> Condition:
    """A camera that sees no colours would not see the patch's."""
    return "night" if np.ptp(walk.frames[0][::8, ::8], axis=2).mean() < _GREY_CHROMA else "near"
