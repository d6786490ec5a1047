"""`attack train`."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, PngImagePlugin

from patchcanary.attacks.advpatch import AdvPatch
from patchcanary.attacks.rendering import RENDERINGS
from patchcanary.attacks.training import train_patch
from patchcanary.core.detector import Detector
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.core.pixels import to_pixels, to_tensor
from patchcanary.core.scenes import victims_of
from patchcanary.core.training import Budget, Progress, no_progress
from patchcanary.core.workspace import Workspace
from patchcanary.evaluation.protocol import CARD, trials
from patchcanary.guard.fingerprint import identity
from patchcanary.media.photos import digest_of, load_photos, look_at, spread
from patchcanary.redteam.tally import Tally

_MAX_PHOTOS, _MAX_TESTED = 500, 50


@dataclass(frozen=True)
class AttackReport:
    tallies: dict[str, Tally]
    """By rendering."""
    on_unseen_photos: bool
    """False when there were too few photos to keep any from the training."""


def train_attack(
    data: Sequence[str | Path],
    detector: Detector,
    out: Path,
    method: AdvPatch,
    budget: Budget,
    *,
    targets: Sequence[str] = (),
    progress: Progress = no_progress,
) -> AttackReport:
    """Write a patch to `out`, with its settings inside, and try it on a fifth of the photos that it never saw."""
    class_ids = detector.protected_ids(targets)
    wrong_class = method.wrong_class_id(detector, class_ids)
    if out.suffix.lower() != ".png":
        raise PatchcanaryError(f"{out} must end in .png: a lossy format would weaken the patch")
    if out.exists() and b"patchcanary\0" not in out.read_bytes():
        raise PatchcanaryError(f"{out} exists and is not a patch from `attack train`: give --out another name")
    photos = load_photos(data, detector.resize, _MAX_PHOTOS)
    scenes = [scene for scene in look_at(photos, detector, progress) if scene.victims(class_ids)]
    labels = [detector.class_names[class_id] for class_id in class_ids]
    if not scenes:
        raise PatchcanaryError(f"no photo shows a clear, large {' or '.join(labels)}: add some that do")
    aside = spread(scenes[4::5], _MAX_TESTED)
    training = [scene for scene in scenes if not any(scene is other for other in aside)]

    workspace = Workspace(
        out, (digest_of(photos), identity(detector), class_ids, method, budget), method.seed, progress
    )
    run = workspace.run("Training the patch", budget)
    patch = to_pixels(
        train_patch(method.against(detector, class_ids), victims_of(training, class_ids, per_scene=3), run)
    )
    settings = {"method": "advpatch", "detector": Path(detector.name).name, "targets": labels, **method.model_dump()}
    notes, buffer = PngImagePlugin.PngInfo(), io.BytesIO()
    notes.add_itxt("patchcanary", json.dumps(settings))
    Image.fromarray(patch).save(buffer, "PNG", pnginfo=notes)
    write_atomically(out, buffer.getvalue())

    tallies = {rendering: Tally() for rendering in RENDERINGS}
    victims = victims_of(aside or training, class_ids)
    for index, victim in enumerate(victims):
        for trial in trials(detector, victim, {"patch": to_tensor(patch)}, index):
            if trial.patch != CARD:
                tallies[trial.rendering].add(victim, trial.outcome, trial.scene.detections, wrong_class)
        progress("Trying the patch", (index + 1) / len(victims))
    workspace.clear()
    return AttackReport(tallies, bool(aside))
