"""A folder of attacked clips with their truth, made once so that any guard can be measured on the same ones."""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.random import Generator
from pydantic import BaseModel, ValidationError

from patchcanary.attacks.clips import REAL_CONDITIONS, Condition, attack_walk, is_in_condition, staged_walk, stretches
from patchcanary.attacks.walkers import Cutout, Walk, tracked_walks
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import read_text, write_atomically
from patchcanary.core.progress import Progress
from patchcanary.detectors.base import Detector
from patchcanary.evaluation.camera import Truth
from patchcanary.evaluation.protocol import Outcome
from patchcanary.ops.pixels import Pixels
from patchcanary.ops.sampling import pick

Walker = Literal["cut-out", "tracked"]

_INDEX = "clips.json"
_TRIES = 3
"""For each walker and condition in one stretch of a scene, until one counts."""


class Attempt(BaseModel, frozen=True):
    """One patch on one walker. If it counts, it has a `truth`, and a video named after it."""

    scene: str
    walker: Walker
    condition: Condition
    patch: str
    outcome: Outcome
    truth: Truth | None = None


class ClipIndex(BaseModel):
    """What `clips.json` holds."""

    format: Literal[1] = 1
    detector: str
    """The name of the detector that the walkers are hidden from, with its size and confidence."""
    is_finished: bool = False
    attempts: dict[str, Attempt] = {}

    @classmethod
    def read(cls, folder: Path) -> "ClipIndex":
        """The index of a folder of clips."""
        try:
            return cls.model_validate_json(read_text(folder / _INDEX))
        except ValidationError:
            raise PatchcanaryError(f"{folder / _INDEX} is not an index of clips: make them again") from None


def described(detector: Detector) -> str:
    """What a clip's truth holds for. The runtime is left out, so that runtimes can be compared on the same clips."""
    return f"{detector.name} at a size of {detector.size} and a confidence of {detector.confidence:g}"


@dataclass
class ClipMaker:
    """Fills `folder`, and goes on where an earlier call stopped. The folder's name must change with these fields."""

    folder: Path
    detector: Detector
    protected: Sequence[int]
    patches: Mapping[str, Pixels]
    cutouts: Sequence[Cutout]
    """With none, the patches follow the scenes' own people."""
    conditions: Sequence[Condition]
    seed: int

    def make(self, videos: Sequence[Path], wanted: int, progress: Progress) -> ClipIndex:
        """Up to `wanted` clips that count in each condition, shared evenly between the videos."""
        is_begun = (self.folder / _INDEX).exists()
        index = ClipIndex.read(self.folder) if is_begun else ClipIndex(detector=described(self.detector))
        counted, from_each = Counter[Condition](), math.ceil(wanted / len(videos))
        order = np.random.default_rng(self.seed).permutation(len(videos)).tolist()
        for place, number in enumerate([] if index.is_finished else order):
            progress("Making clips", max(place / len(videos), min(counted[it] for it in self.conditions) / wanted))
            room = {it: min(from_each, wanted - counted[it]) for it in self.conditions}
            counted.update(self._attack_video(index, videos[number], number, room))
        index.is_finished = True
        self._save(index)
        return index

    def _attack_video(
        self, index: ClipIndex, video: Path, number: int, room: dict[Condition, int]
    ) -> Iterator[Condition]:
        """The condition of each clip that counts. A condition takes one from a stretch, while it has `room`."""
        for part, scene in enumerate(stretches(video) if any(room.values()) else ()):
            people = cache(partial(tracked_walks, scene, self.detector, self.protected))
            for condition in (it for it in room if room[it]):
                names = (f"{condition}-{number:03}-{part:02}-{turn}" for turn in range(_TRIES))
                walk_from = partial(self._walk, scene, people, condition)
                if any(self._counts(index, name, video, condition, walk_from) for name in names):
                    room[condition] -= 1
                    yield condition
            if not any(room.values()):
                break

    def _walk(
        self, scene: Sequence[Pixels], people: Callable[[], list[Walk]], condition: Condition, rng: Generator
    ) -> Walk | None:
        if self.cutouts:
            return staged_walk(scene, self.cutouts, condition, self.protected[0], rng)
        assert condition in REAL_CONDITIONS
        suitable = [walk for walk in people() if is_in_condition(walk, condition)]
        return pick(suitable, rng) if suitable else None

    def _counts(
        self,
        index: ClipIndex,
        name: str,
        video: Path,
        condition: Condition,
        walk_from: Callable[[Generator], Walk | None],
    ) -> bool:
        """Make this attempt, unless the index has it already."""
        seed = self.seed + zlib.crc32(name.encode())
        rng = np.random.default_rng(seed)
        if name not in index.attempts:
            if (walk := walk_from(rng)) is None:
                return False
            patch = pick(list(self.patches), rng)
            outcome, clip = attack_walk(walk, self.patches[patch], self.detector, condition=condition, seed=seed)
            if clip:
                write_atomically(self.folder / f"{name}.mp4", clip.video)
            index.attempts[name] = Attempt(
                scene=video.name.encode(errors="replace").decode(),
                walker="cut-out" if self.cutouts else "tracked",
                condition=condition,
                patch=patch,
                outcome=outcome,
                truth=clip.truth if clip else None,
            )
            self._save(index)
        return index.attempts[name].outcome == "hidden"

    def _save(self, index: ClipIndex) -> None:
        write_atomically(self.folder / _INDEX, index.model_dump_json().encode())
