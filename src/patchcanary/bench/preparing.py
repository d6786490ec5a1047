"""The guard and the patch of a benchmark that was given photos to train on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from patchcanary.attacks.advpatch import AdvPatch
from patchcanary.attacks.training import train_patch
from patchcanary.core.detector import Detector
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.pixels import to_pixels
from patchcanary.core.scenes import victims_of
from patchcanary.core.training import Budget, Progress
from patchcanary.core.workspace import Workspace, key_of
from patchcanary.fitting.fit import fit
from patchcanary.fitting.settings import QUICK, FitSettings
from patchcanary.guard.fingerprint import identity
from patchcanary.media.images import write_image
from patchcanary.media.photos import load_photos, look_at
from patchcanary.media.sources import find_sources


def require_disjoint(train: Sequence[str], test: Sequence[str]) -> None:
    training = {source.path.resolve() for source in find_sources(train)}
    for source in find_sources(test):
        if source.error or source.path.resolve() in training:
            raise PatchcanaryError(
                f"{source.path}: {source.error or 'it is in both --train and --test: keep them apart'}"
            )


@dataclass(frozen=True)
class Preparation:
    """What it makes is kept in `out`, under a name that changes with anything that would change it."""

    train: Sequence[str]
    detector: Detector
    protect: Sequence[str]
    out: Path
    quick: bool
    seed: int
    progress: Progress

    def guard(self) -> Path:
        path = self.out / f"fitted-{self._key}.guard"
        if not path.exists():
            options = {"protect": self.protect, "seed": self.seed, **(QUICK if self.quick else {})}
            fit(self.train, self.detector, path, FitSettings.model_validate(options), self.progress)
        return path

    def patch(self) -> Path:
        """An AdvPatch from noise, which no fit has seen."""
        path = self.out / f"advpatch-{self._key}.png"
        if path.exists():
            return path
        targets = self.detector.protected_ids(self.protect)
        photos = load_photos(self.train, self.detector.resize, 150 if self.quick else 500)
        victims = victims_of(look_at(photos, self.detector, self.progress), targets, per_scene=3)
        if not victims:
            raise PatchcanaryError("no training photo has a clear, large object of a protected class: add some")
        workspace = Workspace(path, self._key, self.seed, self.progress)
        run = workspace.run("Training a patch", Budget(60 if self.quick else 600))
        write_image(
            path, to_pixels(train_patch(AdvPatch(seed=self.seed).against(self.detector, targets), victims, run))
        )
        workspace.clear()
        return path

    @cached_property
    def _key(self) -> str:
        files = [(str(it.path.resolve()), it.error or it.path.stat().st_mtime_ns) for it in find_sources(self.train)]
        return key_of((files, identity(self.detector), list(self.protect), self.quick, self.seed))
