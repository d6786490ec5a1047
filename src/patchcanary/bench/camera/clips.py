"""A folder of attacked clips with their truth, made once so that any guard can be measured on the same ones."""

import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.random import Generator
from pydantic import BaseModel, ValidationError

from patchcanary.attacks.footage.clips import Condition, attack_walk, is_in_condition, staged_walk, stretches
from patchcanary.attacks.footage.walks import Cutout, Walk
from patchcanary.attacks.footage.wearers import TrackedWearer, find_wearers
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import read_text, write_atomically
from patchcanary.core.progress import Progress
from patchcanary.detectors.base import Detector
from patchcanary.ops.pixels import Pixels
from patchcanary.ops.sampling import pick
from patchcanary.protocol.playback import Truth
from patchcanary.protocol.trials import Outcome

Walker = Literal["cut-out", "tracked"]
Stage = Callable[[Condition, Generator], Walk | None]
"""A real person, or six seconds of a scene for a cut-out to cross. It gives a walk if it suits the condition."""

_INDEX = "clips.json"
_TRIES = 3
"""Attempts on one stage in one condition, until one counts."""
_STAGES_A_CLIP = 3
"""One video offers at most this many stages for each clip that is wanted, so a long one is not searched to its end."""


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
    conditions: Mapping[Walker, Sequence[Condition]]
    wanted: int
    """How many clips that count are wanted for each kind of walker in each condition."""
    seed: int

    def make(self, videos: Sequence[Path], progress: Progress) -> ClipIndex:
        """Attack walkers until there are enough clips, or the videos offer no more."""
        is_begun = (self.folder / _INDEX).exists()
        index = ClipIndex.read(self.folder) if is_begun else ClipIndex(detector=described(self.detector))
        for walker, conditions in {} if index.is_finished else self.conditions.items():
            counted, stages = Counter[Condition](), self._stages(videos, walker)
            while (short := [name for name in conditions if counted[name] < self.wanted]) and (
                offer := next(stages, None)
            ):
                progress(f"Making clips of {walker} walkers", counted.total() / self.wanted / len(conditions))
                place, video, stage = offer
                for condition in short:
                    names = (f"{walker}-{condition}-{place}-{turn}" for turn in range(_TRIES))
                    counted[condition] += any(self._counts(index, name, video, condition, stage) for name in names)
        index.is_finished = True
        self._save(index)
        return index

    def _stages(self, videos: Sequence[Path], walker: Walker) -> Iterator[tuple[str, Path, Stage]]:
        """Each stage's name and video. The videos take turns, so that the clips come from as many as possible."""
        most = _STAGES_A_CLIP * self.wanted

        @cache
        def wearers_in(video: Path) -> list[TrackedWearer]:
            return list(islice(find_wearers(video, self.detector, self.protected), most))

        def stage_in(video: Path, turn: int) -> Stage | None:
            if walker == "tracked":
                wearers = wearers_in(video)
                return partial(_real_walk, wearers[turn].walk()) if turn < len(wearers) else None
            scene = next(islice(stretches(video), turn, most), None)
            return None if scene is None else partial(self._staged_walk, scene)

        queue = deque((int(number), 0) for number in np.random.default_rng(self.seed).permutation(len(videos)))
        while queue:
            number, turn = queue.popleft()
            if stage := stage_in(videos[number], turn):
                yield f"{number:03}-{turn:02}", videos[number], stage
                queue.append((number, turn + 1))

    def _staged_walk(self, scene: Sequence[Pixels], condition: Condition, rng: Generator) -> Walk:
        return staged_walk(scene, self.cutouts, condition, self.protected[0], rng)

    def _counts(self, index: ClipIndex, name: str, video: Path, condition: Condition, stage: Stage) -> bool:
        """Make this attempt, unless the index has it already."""
        seed = self.seed + zlib.crc32(name.encode())
        rng = np.random.default_rng(seed)
        if name not in index.attempts:
            if (walk := stage(condition, rng)) is None:
                return False
            patch = pick(list(self.patches), rng)
            outcome, clip = attack_walk(walk, self.patches[patch], self.detector, condition=condition, seed=seed)
            if clip:
                write_atomically(self.folder / f"{name}.mp4", clip.video)
            index.attempts[name] = Attempt(
                scene=video.name.encode(errors="replace").decode(),
                walker="cut-out" if walk.cutout else "tracked",
                condition=condition,
                patch=patch,
                outcome=outcome,
                truth=clip.truth if clip else None,
            )
            self._save(index)
        return index.attempts[name].outcome == "hidden"

    def _save(self, index: ClipIndex) -> None:
        write_atomically(self.folder / _INDEX, index.model_dump_json().encode())


def _real_walk(walk: Walk, condition: Condition, rng: Generator) -> Walk | None:
    return walk if is_in_condition(walk, condition) else None
