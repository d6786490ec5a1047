"""`attack train`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from patchcanary.adversary.evasion import PARTS, evading
from patchcanary.adversary.one_photo import passes
from patchcanary.attacks.objectives import Objective, Worn
from patchcanary.attacks.placement import Placement
from patchcanary.attacks.presets import Preset
from patchcanary.attacks.rendering import RENDERINGS
from patchcanary.attacks.training import Attack
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.progress import Progress, no_progress
from patchcanary.core.scene import Scene
from patchcanary.detectors.base import Detector
from patchcanary.evaluation.protocol import noise_card, trials
from patchcanary.fitting.generator import make_generator
from patchcanary.fitting.textures import natural_reference
from patchcanary.guard.fingerprint import identity
from patchcanary.guard.guard import Guard
from patchcanary.media.photos import Photo, digest_of, load_photos, look_at, spread
from patchcanary.redteam.patch_file import require_free, write_patch
from patchcanary.redteam.tally import Tally
from patchcanary.training.loop import Budget
from patchcanary.training.victims import victims_of
from patchcanary.training.workspace import Workspace, digest

_MAX_PHOTOS, _MAX_TESTED = 500, 30
_DRAWS = 4
_UNAWARE_SHARE, _GENERATOR_SHARE = 0.15, 0.3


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
    preset: Preset,
    budget: Budget,
    *,
    targets: Sequence[str] = (),
    guard: Guard | None = None,
    evade: Sequence[str] = PARTS,
    progress: Progress = no_progress,
) -> AttackReport:
    """Write a patch to `out`, with its settings inside, and try it on a fifth of the photos that it never saw."""
    class_ids = guard.protected if guard else detector.protected_ids(targets)
    wrong_class = preset.wrong_class_id(detector, class_ids)
    require_free(out)
    if preset.method == "naturalistic" and preset.generator is None:
        preset, budget = _with_own_generator(data, out, preset, budget, progress)
    attack = None if preset.method == "upc" and not preset.picture else preset.against(detector, class_ids)
    photos = load_photos(data, detector.resize, _MAX_PHOTOS)
    everything = look_at(photos, detector, progress)
    labels = [detector.class_names[class_id] for class_id in class_ids]
    if not victims_of(everything, class_ids):
        raise PatchcanaryError(f"no photo shows a clear, large {' or '.join(labels)}: add some that do")
    training, aside = _split(photos, everything, class_ids)
    attack = attack or preset.against(detector, class_ids, natural_reference(everything, class_ids, wrong_class))
    if guard:
        attack = _aware(attack, evading(guard, evade))

    files = [path.read_bytes() for path in preset.files]
    job = (
        digest_of(photos),
        identity(detector),
        class_ids,
        preset,
        files,
        budget,
        guard and (guard.calibration, evade),
    )
    workspace = Workspace(out, job, preset.seed, progress)
    victims = victims_of(training, class_ids, per_scene=3)
    patch = preset.train(attack, victims, lambda stage, share: workspace.run(stage, budget.share(share)))
    settings = {"detector": Path(detector.name).name, "targets": labels, **preset.recorded()}
    write_patch(out, patch, settings | {"evades": list(evade) if guard else []})

    tallies = {rendering: Tally() for rendering in RENDERINGS}
    victims, pictures = victims_of(aside or training, class_ids), {"patch": patch, "noise": noise_card(patch)}
    for index, victim in enumerate(victims):
        tried = trials(detector, victim, pictures, index, placement=Placement(pieces=preset.pieces))
        worn = {(trial.rendering, trial.patch): trial for trial in tried}
        for rendering in RENDERINGS:
            trial, noise = worn[rendering, "patch"], worn[rendering, "noise"]
            found = trial.scene.detections
            tallies[trial.rendering].add(victim, trial.outcome, found, noise.outcome == "hidden", wrong_class)
            if guard and trial.outcome == "hidden":
                fresh = np.random.default_rng([preset.seed, index])
                tallies[trial.rendering].passed += passes(guard, victim, trial.scene, _DRAWS, fresh) / _DRAWS
        progress("Trying the patch", (index + 1) / len(victims))
    workspace.clear()
    return AttackReport(tallies, bool(aside))


def _split(
    photos: Sequence[Photo], scenes: Sequence[Scene], class_ids: Sequence[int]
) -> tuple[list[Scene], list[Scene]]:
    """Of the scenes with a victim, most to train on and a fifth to try on. A video's fifth is one stretch of it."""
    usable = [(photo, scene) for photo, scene in zip(photos, scenes, strict=True) if scene.victims(class_ids)]
    stills, frames = ([scene for photo, scene in usable if photo.source.is_video == it] for it in (False, True))
    aside = [*spread(stills[4::5], _MAX_TESTED), *frames[len(frames) - len(frames) // 5 :]]
    return [scene for _, scene in usable if not any(scene is it for it in aside)], spread(aside, _MAX_TESTED)


def _with_own_generator(
    data: Sequence[str | Path], out: Path, preset: Preset, budget: Budget, progress: Progress
) -> tuple[Preset, Budget]:
    """It takes a share of the budget, and stays beside the patch."""
    job = digest(([str(it) for it in data], budget, preset.seed))
    if not (path := out.with_suffix(f".generator-{job[:8]}.safetensors")).exists():
        make_generator(data, path, budget.share(_GENERATOR_SHARE), preset.seed, progress)
    return preset.model_copy(update={"generator": path}), budget.share(1 - _GENERATOR_SHARE)


def _aware(attack: Attack, evasion: Objective) -> Attack:
    """It first learns to hide at all, which is far cheaper without the guard."""

    def objective(worn: Worn) -> Tensor:
        return (
            attack.objective(replace(worn, spent=worn.spent / _UNAWARE_SHARE))
            if worn.spent < _UNAWARE_SHARE
            else evasion(worn)
        )

    return replace(attack, objective=objective, full_scale_from=_UNAWARE_SHARE)
