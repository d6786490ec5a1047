"""The work that is kept for each video: the bare detector's passes, its wearers, and what each defence made of it."""

import copy
import io
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchcanary.attacks.footage.wearers import TrackedWearer, find_wearers
from patchcanary.bench.cache import ATTACKING, DETECTING, EVERYTHING, JsonCache, code_key, files_key
from patchcanary.bench.defences.registry import NamedDefence
from patchcanary.bench.preparing import Preparation
from patchcanary.core.detections import Detections, Scene
from patchcanary.core.files import write_atomically
from patchcanary.core.verdict import Defence
from patchcanary.detectors.base import Detector
from patchcanary.gradients.workspace import digest
from patchcanary.guard.guard import Guard
from patchcanary.ops.pixels import Pixels

_MOST_PASSES = 3600
"""The passes that are kept for one video. That is ten minutes, and bounds the memory and the file."""


class VideoCache:
    """The files of one video in the run's cache. They are named by the video's content and the detector."""

    def __init__(self, video: Path, prepare: Preparation) -> None:
        self._video, self._detector, self._seed = video, prepare.detector, prepare.plan.seed
        detector_key = digest((prepare.hashes.detector, self._detector.size, self._detector.confidence))
        self._folder = prepare.out / "cache" / detector_key / files_key([video])

    def wearers(self, class_ids: Sequence[int], most: int) -> list[TrackedWearer]:
        """Up to `most` people in the video who can be dressed in an attack."""
        path = self._folder / f"wearers-{digest((code_key(*ATTACKING), [*class_ids], most))}.npz"
        if not path.exists():
            found = islice(find_wearers(self._video, self._detector, class_ids), most)
            rows = [((wearer.frames.start, wearer.class_id), wearer.boxes, wearer.silhouettes) for wearer in found]
            _write(path, {f"{number}-{part}": row[part] for number, row in enumerate(rows) for part in range(3)})
        arrays = iter(_read(path).values())
        return [
            TrackedWearer(range(start, start + len(boxes)), boxes, int(class_id), self._video, silhouettes)
            for (start, class_id), boxes, silhouettes in zip(arrays, arrays, arrays, strict=True)
        ]

    def played(self, named: NamedDefence, key: object, play: Callable[[Defence, Detector], Any]) -> Any:
        """The JSON value that `play` gives, or that it gave in an earlier run with this defence and `key`.

        `play` gets the defence and the bare detector, which looks at each frame only once for all defences.
        """

        def work() -> Any:
            passes = _BarePasses(self._detector, self._folder / f"passes-{code_key(*DETECTING)}.npz")
            defence = named.defence
            value = play(
                _SharingGuard(defence, passes.detector) if isinstance(defence, Guard) else defence, passes.detector
            )
            passes.save()
            return value

        if named.key is None:
            return work()
        results = JsonCache(self._folder / "results.json")
        value = results.get("played", (code_key(*EVERYTHING), named.key, self._seed, key), work)
        results.save()
        return value


class _BarePasses:
    """A cache of passes in the file at `path`. Its `detector` runs the model only on frames that the cache lacks."""

    def __init__(self, detector: Detector, path: Path) -> None:
        self._original, self._path, self._arrays = detector, path, _read(path) if path.exists() else {}
        self._stored, self.detector = len(self._arrays), copy.copy(detector)
        vars(self.detector)["look_at_all"] = lambda frames: [*map(self._look, frames)]

    def save(self) -> None:
        if len(self._arrays) > self._stored:
            _write(self._path, self._arrays)

    def _look(self, frame: Pixels) -> Scene:
        pixels = self._original.resize(frame)
        names = [f"{digest(pixels)}-{part}" for part in ("detections", "weak")]
        if names[0] in self._arrays:
            tables, classes = (self._arrays[name] for name in names), self._original.class_names
            found, weak = (Detections.of(rows[:, :4], rows[:, 4], rows[:, 5], classes) for rows in tables)
            return Scene(pixels, found, weak, frame)
        scene = self._original.look(frame)
        if len(self._arrays) < len(names) * _MOST_PASSES:
            for name, part in zip(names, (scene.detections, scene.weak), strict=True):
                self._arrays[name] = np.column_stack([part.boxes, part.scores, part.class_ids]).astype(np.float32)
        return scene


class _SharingGuard(Guard):
    """A guard whose first pass over a frame is `bare`'s. Its examiner keeps the real detector for every other pass."""

    def __init__(self, guard: Guard, bare: Detector) -> None:
        vars(self).update(vars(guard))
        self._bare = bare

    @property
    def detector(self) -> Detector:
        return self._bare


def _read(path: Path) -> dict[str, NDArray[Any]]:
    with np.load(path) as arrays:
        return dict(arrays)


def _write(path: Path, arrays: dict[str, Any]) -> None:
    np.savez(content := io.BytesIO(), **arrays)
    write_atomically(path, content.getvalue())
