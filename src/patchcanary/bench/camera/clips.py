"""A folder of attacked clips with their truth, made once so that any guard can be measured on the same ones."""

import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.random import Generator
from pydantic import BaseModel, ValidationError

from patchcanary.attacks.footage import clips
from patchcanary.attacks.footage.clips import CONDITIONS, REAL_CONDITIONS, Condition, attack_walk
from patchcanary.attacks.footage.walks import Cutout, TrackedWearer, Walk, stretches
from patchcanary.bench.plan import BenchPlan, as_text
from patchcanary.bench.report.figures import CAUGHT, MISSED, Picture
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import read_text, write_atomically
from patchcanary.core.progress import Progress
from patchcanary.detectors.base import Detector
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.playback import ClipResult, Truth
from patchcanary.protocol.trials import Outcome

Walker = Literal["cut-out", "tracked"]
Stage = Callable[[Condition, Generator], Walk | None]
"""A source of walks: a real person, or six seconds of a scene for a cut-out to cross. None means a wrong size."""

_INDEX = "clips.json"
_TRIES = 3
"""The number of attempts on one stage in one condition. With more patches than this, each patch gets one."""
_STAGES_A_CLIP = 3
"""One video offers at most this many stages for each clip that is wanted, so a long one is not searched to its end."""


class Attempt(BaseModel, frozen=True):
    """One patch on one walker. If the patch hides them, the attempt has a `truth` and a video file of its name."""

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

    def write(self, folder: Path) -> None:
        """Save the index in its folder."""
        write_atomically(folder / _INDEX, self.model_dump_json().encode())


def described(detector: Detector) -> str:
    """The detector settings that a clip is valid for. The runtime is left out, so all runtimes can share clips."""
    return f"{detector.name} at a size of {detector.size} and a confidence of {detector.confidence:g}"


def conditions_of(plan: BenchPlan) -> dict[Walker, list[Condition]]:
    """The conditions for each kind of walker. Cut-outs, if there are any, take over the field conditions."""
    for_cutouts = CONDITIONS if plan.cutouts else ()
    for_real = [name for name in REAL_CONDITIONS if name == "garment" or name not in for_cutouts]
    possible = dict.fromkeys([*for_real, *for_cutouts])
    if impossible := [name for name in plan.conditions if name not in possible]:
        advice = f"choose from {', '.join(possible)}" + ", or give --cutouts" * (not plan.cutouts)
        raise PatchcanaryError(f"these walkers have no condition {impossible[0]!r}: {advice}")
    return {
        "tracked": [name for name in for_real if name in (plan.conditions or ("patch", "garment"))],
        "cut-out": [name for name in for_cutouts if name in (plan.conditions or CONDITIONS)],
    }


def clip_picture(frames: Sequence[Pixels], truth: Truth, result: ClipResult, caption: str) -> Picture:
    """The walker as their incident starts, or else half-way through the time in which they are hidden."""
    hidden = np.flatnonzero(truth.hidden)
    number = result.on_walker[0].frame if result.caught else hidden[len(hidden) // 2]
    wearer = geometry.stack(filter(None, [truth.boxes[number]]))
    alarm = geometry.stack(incident.box for incident in result.on_walker[:1])
    return Picture.of(frames[number], wearer, alarm, CAUGHT if result.caught else MISSED, caption)


@dataclass
class ClipMaker:
    """Fills `folder` with clips, and resumes after a stop. Give it another folder whenever a field changes."""

    folder: Path
    detector: Detector
    wearers_in: Callable[[Path, int], Sequence[TrackedWearer]]
    """Takes a video and a count, and gives at most that many of the people in the video."""
    protected: Sequence[int]
    patches: Mapping[str, Pixels]
    cutouts: Sequence[Cutout]
    conditions: Mapping[Walker, Sequence[Condition]]
    wanted: int
    """Successful attack clips wanted for each kind of walker in each condition."""
    seed: int

    def make(self, videos: Sequence[Path], progress: Progress) -> None:
        """Attack walkers until there are enough clips, or the videos offer no more."""
        is_begun = (self.folder / _INDEX).exists()
        index = ClipIndex.read(self.folder) if is_begun else ClipIndex(detector=described(self.detector))
        for walker, conditions in {} if index.is_finished else self.conditions.items():
            counted = {condition: set[tuple[str, str]]() for condition in conditions}
            # Every real person is tried before anyone wears a second patch.
            rounds = range(len(self.patches) if walker == "tracked" else 1)
            stages = chain.from_iterable(self._stages(videos, walker) for _ in rounds)
            while (short := [name for name in conditions if len(counted[name]) < self.wanted]) and (
                offer := next(stages, None)
            ):
                done = sum(map(len, counted.values())) / self.wanted / len(conditions)
                progress(f"Making clips of {walker} walkers", done)
                place, video, stage = offer
                for condition in short:
                    for name, patch in self._turns(f"{walker}-{condition}-{place}"):
                        is_new = (place, patch) not in counted[condition]
                        if is_new and self._attempt(index, name, video, condition, stage, patch):
                            counted[condition].add((place, patch))
                            break
        index.is_finished = True
        index.write(self.folder)

    def _turns(self, prefix: str) -> list[tuple[str, str]]:
        """The name and the patch of each attempt on one stage in one condition. The patches come in a random order."""
        order = np.random.default_rng(self.seed + zlib.crc32(prefix.encode())).permutation(list(self.patches)).tolist()
        return [(f"{prefix}-{turn}", order[turn % len(order)]) for turn in range(max(_TRIES, len(order)))]

    def _stages(self, videos: Sequence[Path], walker: Walker) -> Iterator[tuple[str, Path, Stage]]:
        """Each stage's name and video. The videos take turns, so that the clips come from as many as possible."""
        most = _STAGES_A_CLIP * self.wanted

        def stage_in(video: Path, turn: int) -> Stage | None:
            if walker == "tracked":
                wearers = self.wearers_in(video, most)
                return partial(_real_walk, cache(wearers[turn].walk)) if turn < len(wearers) else None
            scene = next(islice(stretches(video), turn, most), None)
            if scene is None:
                return None
            return lambda condition, rng: clips.staged_walk(scene, self.cutouts, condition, self.protected[0], rng)

        queue = deque((int(number), 0) for number in np.random.default_rng(self.seed).permutation(len(videos)))
        while queue:
            number, turn = queue.popleft()
            if stage := stage_in(videos[number], turn):
                yield f"{number:03}-{turn:02}", videos[number], stage
                queue.append((number, turn + 1))

    def _attempt(
        self, index: ClipIndex, name: str, video: Path, condition: Condition, stage: Stage, patch: str
    ) -> bool:
        """Make this attempt, unless the index has it already, and return whether it counts."""
        seed = self.seed + zlib.crc32(name.encode())
        if name not in index.attempts:
            if (walk := stage(condition, np.random.default_rng(seed))) is None:
                return False
            outcome, clip = attack_walk(walk, self.patches[patch], self.detector, condition=condition, seed=seed)
            if clip:
                write_atomically(self.folder / f"{name}.mp4", clip.video)
            index.attempts[name] = Attempt(
                scene=as_text(video.name),
                walker="cut-out" if walk.cutout else "tracked",
                condition=condition,
                patch=patch,
                outcome=outcome,
                truth=clip.truth if clip else None,
            )
            index.write(self.folder)
        return index.attempts[name].outcome == "hidden"


def _real_walk(read_walk: Callable[[], Walk], condition: Condition, rng: Generator) -> Walk | None:
    walk = read_walk()
    return walk if clips.is_in_condition(walk, condition) else None
