"""The guard and the patch of a benchmark that was given photos to train on."""

from collections.abc import Sequence
from pathlib import Path

from patchcanary.attacks.advpatch import AdvPatch
from patchcanary.attacks.training import train_patch
from patchcanary.core.detector import Detector
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.pixels import to_pixels
from patchcanary.core.scenes import victims_of
from patchcanary.core.training import Budget, Progress
from patchcanary.core.workspace import Workspace
from patchcanary.fitting.fit import fit
from patchcanary.fitting.settings import QUICK, FitSettings
from patchcanary.media.images import write_image
from patchcanary.media.photos import digest_of, load_photos, look_at
from patchcanary.media.sources import find_sources


def require_disjoint(train: Sequence[str], test: Sequence[str]) -> None:
    training = {source.path.resolve() for source in find_sources(train)}
    for source in find_sources(test):
        if source.error or source.path.resolve() in training:
            raise PatchcanaryError(
                f"{source.path}: {source.error or 'it is in both --train and --test: keep them apart'}"
            )


def fitted_guard(
    train: Sequence[str],
    detector: Detector,
    protect: Sequence[str],
    out: Path,
    quick: bool,
    seed: int,
    progress: Progress,
) -> Path:
    """Fitted once: a later run into the same folder uses it again."""
    path = out / "fitted.guard"
    if not path.exists():
        settings = FitSettings.model_validate({"protect": protect, "seed": seed, **(QUICK if quick else {})})
        fit(train, detector, path, settings, progress)
    return path


def fresh_patch(
    train: Sequence[str],
    detector: Detector,
    protected: Sequence[int],
    out: Path,
    quick: bool,
    seed: int,
    progress: Progress,
) -> Path:
    """An AdvPatch from noise, which no fit has seen. Trained once, like the guard."""
    path = out / "advpatch.png"
    if not path.exists():
        photos = load_photos(train, detector.resize, 150 if quick else 500)
        victims = victims_of(look_at(photos, detector, progress), protected, per_scene=3)
        if not victims:
            raise PatchcanaryError(
                "no training photo has a clear, large object of a protected class: give some that do"
            )
        workspace = Workspace(path, (digest_of(photos), detector.name, quick, seed), seed, progress)
        run = workspace.run("Training a patch", Budget(60 if quick else 600))
        write_image(path, to_pixels(train_patch(AdvPatch(seed=seed).against(detector, protected), victims, run)))
        workspace.clear()
    return path
