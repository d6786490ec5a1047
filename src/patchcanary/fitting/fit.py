"""From a folder of ordinary photos to a guard file."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from patchcanary.adversary.evasion import evading
from patchcanary.attacks.presets import Preset
from patchcanary.attacks.shipped import shipped_patches, starting_patch
from patchcanary.attacks.training import train_patch
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.progress import Progress, no_progress
from patchcanary.core.scene import Scene
from patchcanary.detectors.base import Detector
from patchcanary.fitting.calibrating import calibrate
from patchcanary.fitting.probes import CANARY_OPACITY, WOODPECKER_OPACITY, train_canaries, train_woodpeckers
from patchcanary.fitting.report import FitReport, measure
from patchcanary.fitting.segmenter import train_segmenter
from patchcanary.fitting.settings import FitSettings
from patchcanary.fitting.textures import Textures
from patchcanary.fitting.windows import TrainingWindows
from patchcanary.guard.calibration import check_rate
from patchcanary.guard.examiner import Examiner
from patchcanary.guard.file import GuardFile
from patchcanary.guard.fingerprint import identity, unseen_canaries
from patchcanary.guard.guard import Guard
from patchcanary.guard.matching import open_for
from patchcanary.media.images import read_picture
from patchcanary.media.photos import digest_of, load_photos, look_at, split_photos, spread
from patchcanary.probes.bank import Bank, Canary, spare_classes
from patchcanary.probes.framing import canary_framing, woodpecker_framing
from patchcanary.repair.finder import PatchFinder
from patchcanary.repair.segmenter import SHIPPED_SEGMENTER, Segmenter
from patchcanary.training.loop import Budget, Run
from patchcanary.training.tensors import resize
from patchcanary.training.victims import VICTIM_CONFIDENCE, VICTIM_HEIGHT, victims_of
from patchcanary.training.workspace import Workspace

MIN_PHOTOS, MIN_VICTIMS = 20, 5
_SHARES = {"attack": 0.1, "segmenter": 0.1, "canaries": 0.42, "woodpeckers": 0.38, "aware attack": 0.2}
"""The last comes on top, in a round that starts from an earlier guard."""
# The last is kept from the probes' training, to measure with.
_ATTACK_STARTS = ("yolov8n-smooth", "yolov8n-fine", "yolov8n-plain")

log = logging.getLogger(__name__)


def fit(
    data: Sequence[str | Path],
    detector: Detector,
    out: Path,
    settings: FitSettings = FitSettings(),  # noqa: B008
    progress: Progress = no_progress,
) -> FitReport:
    """Write a guard for `detector` to `out`. Called again after a kill, it goes on from where it was."""
    check_rate(settings.false_alarms)
    _refuse_what_would_be_ignored(settings)
    protected = detector.protected_ids(settings.protect)
    given = _given_canaries(detector, protected, settings)
    earlier = open_for(detector, settings.start) if settings.start else None
    segmenter = (
        Segmenter.load(settings.segmenter or SHIPPED_SEGMENTER)
        if settings.segmenter or not earlier
        else earlier.segmenter
    )
    _refuse_to_overwrite(out)
    photos = load_photos(data, detector.resize, settings.max_photos)
    if len(photos) < MIN_PHOTOS:
        raise PatchcanaryError(f"fit needs at least {MIN_PHOTOS} different photos, and found {len(photos)}: give more")
    training, aside = split_photos(photos)
    # With no training they stay unused, since the earlier guard may have learned from them.
    scenes = look_at(training if settings.trains else [], detector, progress)
    if settings.trains:
        _require_victims(scenes, detector, protected)
    inputs = segmenter.tensors(), given, earlier and earlier.bank
    workspace = Workspace(out, (digest_of(photos), identity(detector), settings, inputs), settings.seed, progress)

    trainer = _Trainer(detector, protected, scenes, settings, workspace)
    if earlier and not settings.trains:
        bank, measuring_patch = earlier.bank, shipped_patches()[_ATTACK_STARTS[-1]]
    else:
        *own_patches, measuring_patch = trainer.attacks()
        if earlier:
            own_patches.append(trainer.attack_on(Guard(earlier.examiner_for(detector), earlier.header.calibration)))
        shipped = [patch for name, patch in shipped_patches().items() if name != _ATTACK_STARTS[-1]]
        textures = Textures([*own_patches, *own_patches, *shipped])
        segmenter = trainer.tuned(segmenter.to(detector.device), textures)
        bank = trainer.bank(given, earlier.bank if earlier else None, textures)
    examiner = Examiner(detector, protected, PatchFinder(segmenter, detector), bank, settings.candidates)

    seed = workspace.seed
    clean = look_at(aside, detector, progress)
    calibration = calibrate(
        examiner, clean, false_alarms=settings.false_alarms, draws=settings.draws, seed=seed, progress=progress
    )
    unseen = spread(victims_of(clean, protected), settings.trials)
    report = measure(Guard(examiner, calibration), unseen, measuring_patch, len(scenes), seed, progress)
    report.notes += trainer.notes
    if any(photo.source.is_video for photo in aside):
        report.false_alarm_bound = None
        report.notes.append("Frames of a video resemble each other, so they cannot bound the rate on other footage.")
    GuardFile.of(examiner, calibration, report.model_dump()).write(out)
    workspace.clear()
    return report


@dataclass
class _Trainer:
    detector: Detector
    protected: Sequence[int]
    scenes: Sequence[Scene]
    settings: FitSettings
    workspace: Workspace

    def __post_init__(self) -> None:
        self.notes: list[str] = []

    def attacks(self) -> list[Tensor]:
        """Shipped patches, retrained against this detector and these classes."""
        shipped, victims = shipped_patches(), victims_of(self.scenes, self.protected, per_scene=3)
        patches = []
        for number, name in enumerate(_ATTACK_STARTS, 1):
            attack = Preset(size=shipped[name].shape[1]).against(self.detector, self.protected, shipped[name])
            run = self._run(f"Making attack {number} of {len(_ATTACK_STARTS)}", _SHARES["attack"] / len(_ATTACK_STARTS))
            patches.append(train_patch(attack, victims, run))
        return patches

    def attack_on(self, guard: Guard) -> Tensor:
        """A patch that knows the last round's guard, for this round to learn from."""
        attack = Preset().against(self.detector, self.protected, starting_patch())
        attack = replace(attack, objective=evading(guard), full_scale_from=0)
        run = self._run("Attacking the earlier guard", _SHARES["aware attack"])
        return train_patch(attack, victims_of(self.scenes, self.protected, per_scene=3), run)

    def tuned(self, segmenter: Segmenter, textures: Textures) -> Segmenter:
        run = self._run("Tuning the segmenter", _SHARES["segmenter"])
        train_segmenter(segmenter, self.scenes, textures, run, rate=3e-5, tuning=True)
        return Segmenter.from_tensors(segmenter.shape, segmenter.tensors()).to(self.detector.device)

    def bank(self, given: Sequence[Canary], earlier: Bank | None, textures: Textures) -> Bank:
        detector, scale = self.detector, self.settings.probe_scale
        near, wide = canary_framing(scale), woodpecker_framing(scale)
        if earlier:
            near, wide, given = earlier.canary_framing, earlier.woodpecker_framing, [*given, *earlier.canaries]
        old = [*earlier.woodpeckers] if earlier else []
        rng = np.random.default_rng(self.workspace.seed)

        def noise(side: int, opacity: float) -> Tensor:
            return _with_opacity(torch.from_numpy(rng.uniform(0.25, 0.75, (3, side, side))).float(), opacity)

        starts = [*given, *(Canary(label, noise(near.probe, CANARY_OPACITY)) for label in self._canary_classes(given))]
        windows = TrainingWindows(self.scenes, self.protected, self.settings.candidates, textures)
        canaries = train_canaries(detector, starts, windows, near, self._run("Growing canaries", _SHARES["canaries"]))
        run = self._run("Growing woodpeckers", _SHARES["woodpeckers"])
        woodpeckers = train_woodpeckers(
            detector,
            old + [noise(wide.probe, WOODPECKER_OPACITY) for _ in range(self.settings.woodpeckers - len(old))],
            windows,
            wide,
            run,
        )
        bank = Bank(canaries, woodpeckers, near, wide)
        if failed := unseen_canaries(detector, bank):
            self.notes.append(
                f"Left out, as the detector never saw it: {', '.join(failed)} canary. Try more --minutes."
            )
            log.warning(self.notes[-1])
        return replace(bank, canaries=[canary for canary in canaries if canary.label not in failed])

    def _canary_classes(self, given: Sequence[Canary]) -> list[str]:
        names = self.detector.class_names
        seen = [class_id for scene in self.scenes for class_id in scene.detections.class_ids.tolist()]
        spare = [names[class_id] for class_id in spare_classes(names, self.protected, seen)]
        if self.settings.canaries and not spare:
            self.notes.append("The detector has no spare class for a canary, so this guard has woodpeckers and repair.")
            log.warning(self.notes[-1])
        unused = [label for label in spare if label not in {canary.label for canary in given}]
        return unused[: max(self.settings.canaries - len(given), 0)]

    def _run(self, stage: str, share: float) -> Run:
        steps = self.settings.steps
        budget = Budget(steps=steps) if steps else Budget(seconds=60 * self.settings.minutes)
        return self.workspace.run(stage, budget.share(share))


def _given_canaries(detector: Detector, protected: Sequence[int], settings: FitSettings) -> list[Canary]:
    canaries = []
    for label, path in settings.canary_pictures:
        [class_id] = detector.class_ids([label])
        if class_id in protected:
            raise PatchcanaryError(f"{label!r} is protected, so it cannot be a canary: name another class")
        side = canary_framing(settings.probe_scale).probe
        picture = _with_opacity(resize(read_picture(path), side, side), CANARY_OPACITY)
        canaries.append(Canary(detector.class_names[class_id], picture))
    return canaries


def _with_opacity(picture: Tensor, opacity: float) -> Tensor:
    return torch.cat([picture[:3], opacity * (picture[3:] if len(picture) == 4 else torch.ones_like(picture[:1]))])


def _refuse_what_would_be_ignored(settings: FitSettings) -> None:
    if not (settings.trains or settings.start):
        raise PatchcanaryError("--minutes 0 sets the thresholds of an earlier guard anew: name it with --start")
    if settings.start and "probe_scale" in settings.model_fields_set:
        raise PatchcanaryError("the probes of --start keep their size: leave out --probe-scale, or --start")
    if not settings.trains and settings.model_fields_set & {"canaries", "woodpeckers", "canary_pictures"}:
        raise PatchcanaryError("--minutes 0 grows no probes: leave out --canary, --canaries and --woodpeckers")


def _refuse_to_overwrite(out: Path) -> None:
    if out.is_file() and out.suffix != ".guard":
        try:
            GuardFile.read(out)
        except PatchcanaryError:
            raise PatchcanaryError(f"{out} exists and is not a guard file: give --out another name") from None


def _require_victims(scenes: Sequence[Scene], detector: Detector, protected: Sequence[int]) -> None:
    found = len(victims_of(scenes, protected, per_scene=3))
    if found < MIN_VICTIMS:
        labels = " or ".join(detector.class_names[class_id] for class_id in protected)
        raise PatchcanaryError(
            f"fit needs at least {MIN_VICTIMS} clear views of a {labels} (score {VICTIM_CONFIDENCE} or more, "
            f"{VICTIM_HEIGHT:.0%} of the image's longer side tall), and the training half has {found}: add such photos"
        )
