"""From a folder of ordinary photos to a guard file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from patchcanary.attacks.applier import trials
from patchcanary.attacks.wearing import PRINT_LIKE, SHARP
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.progress import Progress, no_progress
from patchcanary.detectors.base import Detector
from patchcanary.fitting.data.dressing import clothed_in, cutouts_in
from patchcanary.fitting.scoring.calibrating import calibrate
from patchcanary.fitting.settings import TRAINING_OPTIONS, FitSettings
from patchcanary.fitting.trainer import Trained, Trainer, given_canaries
from patchcanary.gradients.loop import Workspace, claimed
from patchcanary.guard.calibration import photos_needed, photos_to_give, upper_bound
from patchcanary.guard.examiner import Examiner
from patchcanary.guard.file import GuardFile
from patchcanary.guard.fingerprint import identity
from patchcanary.guard.guard import Guard
from patchcanary.guard.hardened import Hardening
from patchcanary.guard.matching import open_for, starter_for
from patchcanary.guard.settings import GuardSettings
from patchcanary.media.sources import Photo, digest_of, load_photos, split_photos, spread
from patchcanary.ops.pixels import Pixels
from patchcanary.probes import Bank, canary_framing, woodpecker_framing
from patchcanary.protocol.trials import (
    RESTORED_IOU,
    VICTIM_CONFIDENCE,
    VICTIM_HEIGHT,
    Victim,
    is_on,
    look_at,
    victims_of,
)
from patchcanary.repair.segmenter import SHIPPED_SEGMENTER, Segmenter, SegmenterWeights

ENOUGH_ATTACKS = 30
"""With fewer successful attacks, a guard that catches every one may still miss one in ten."""
MIN_PHOTOS, MIN_VICTIMS = 20, 5


class FitReport(BaseModel):
    """Counts on the photos kept aside. `hidden` of the `attacks` succeeded; `caught` and `restored` count those."""

    training_photos: int = 0
    clean_photos: int
    clean_views: int
    false_alarms: int
    false_alarm_bound: float | None
    """The rate's upper bound at 90% confidence. It is None for video, whose frames are not independent."""
    attacks: int = 0
    hidden: int = 0
    caught: int = 0
    restored: int = 0
    notes: list[str] = []


def measure(guard: Guard, victims: Sequence[Victim], patch: Pixels, seed: int, progress: Progress) -> FitReport:
    """Put the patch on each victim, by turns sharp and print-like, and count what the guard does."""
    calibration, rng = guard.calibration, np.random.default_rng(seed)
    setting = guard.detector.size, guard.detector.confidence
    [clean] = (scores for scores in calibration.clean if (scores.size, scores.confidence) == setting)
    alarms = sum(score > guard.rule.threshold for score in clean.highest.get(",".join(guard.checks), []))
    report = FitReport(
        clean_photos=calibration.photos,
        clean_views=calibration.photos * calibration.views,
        false_alarms=alarms,
        false_alarm_bound=upper_bound(alarms / calibration.views, calibration.photos),
        attacks=len(victims),
    )
    for index, victim in enumerate(victims):
        trial = trials(guard.detector, [victim], index, rendering=(SHARP, PRINT_LIKE)[index % 2]).of(patch)
        if trial.outcome(victim) == "hidden":
            verdict = guard.judge(trial.scene, rng)
            report.hidden += 1
            report.caught += any(is_on(victim, finding.box) for finding in verdict.findings)
            report.restored += victim.confidence_in(verdict.detections, RESTORED_IOU) > 0
        progress("Measuring", (index + 1) / len(victims))
    report.notes = _caveats(report, calibration.false_alarms)
    return report


def _caveats(report: FitReport, rate: float) -> list[str]:
    notes = []
    if report.clean_photos < (needed := photos_needed(rate)):
        notes.append(
            f"{report.clean_photos} clean photos are too few to support {rate:.1%} false alarms, "
            f"which takes {needed} kept aside. The threshold lies above every one of them; "
            f"fit on {photos_to_give(rate)} or more."
        )
    if report.hidden < ENOUGH_ATTACKS:
        notes.append(
            f"{report.hidden} successful attacks are too few to tell how much this guard catches, which takes "
            f"{ENOUGH_ATTACKS}. Give more photos, --trials or --minutes, or measure it with `patchcanary bench`."
        )
    return notes


def fit(
    data: Sequence[str | Path],
    detector: Detector,
    out: Path,
    settings: FitSettings = FitSettings(),  # noqa: B008
    progress: Progress = no_progress,
) -> FitReport:
    """Write a guard for `detector` to `out`. Called again after a kill, it goes on from where it was.

    `data` names photos, folders, globs or videos with no patch in them. `progress` gets a stage and its share done.
    """
    if detector.final_boxes_only:  # Such a detector has no gradients, so it is only calibrated.
        settings = FitSettings(**settings.model_dump(exclude_unset=True, exclude=TRAINING_OPTIONS), minutes=0)
    settings.check(needs_start=not detector.final_boxes_only)
    _refuse_to_overwrite(out)
    with claimed(out):
        earlier = open_for(detector, settings.start) if settings.start else None
        if earlier:
            record, settings = earlier.header.detector, settings.following(earlier.header)
            detector = detector.with_defaults(size=record.size, confidence=record.confidence)
        return _fit(data, detector, out, settings, earlier, progress)


def _fit(
    data: Sequence[str | Path],
    detector: Detector,
    out: Path,
    settings: FitSettings,
    earlier: GuardFile | None,
    progress: Progress,
) -> FitReport:
    protected = detector.protected_ids(settings.protect)
    canaries = given_canaries(detector, protected, settings)
    segmenter = _first_segmenter(settings, earlier)
    training, aside = _photos(data, detector, settings)
    scenes = look_at(training, detector, progress)
    victims = victims_of(scenes, protected, per_scene=3)
    if settings.trains:
        _require_victims(len(victims), detector, protected)
    clothed = clothed_in(training, scenes, settings.clothes, victims)
    job = digest_of([*training, *aside]), identity(detector), settings, segmenter, canaries, earlier and earlier.header
    workspace = Workspace(out, job, settings.seed, progress)

    hardening = _first_hardening(detector, protected, earlier)
    if not settings.trains:
        bank = earlier.bank if earlier else Bank([], [], canary_framing(), woodpecker_framing())
        trained = Trained(bank, segmenter, hardening)
    else:
        cutouts = cutouts_in(training, scenes, protected, settings.clothes)
        trainer = Trainer(detector, protected, scenes, victims, clothed, cutouts, settings, workspace)
        trained = trainer.train(earlier, segmenter, hardening, canaries)

    todays = GuardSettings().changed(suspects={"weak_score": settings.weak_threshold})
    copy = trained.hardening.applied_to(detector) if trained.hardening else None
    examiner = Examiner(detector, protected, Segmenter(trained.segmenter, detector.runtime), trained.bank, todays, copy)
    guard, report = _calibrate_and_measure(examiner, aside, trained, settings, workspace)
    report.training_photos = len(scenes)
    GuardFile.of(examiner, guard.calibration, report.model_dump()).write(out)
    workspace.clear()
    return report


def _calibrate_and_measure(
    examiner: Examiner, aside: Sequence[Photo], trained: Trained, settings: FitSettings, workspace: Workspace
) -> tuple[Guard, FitReport]:
    seed, progress = workspace.seed, workspace.progress
    calibration = calibrate(
        examiner,
        [photo.pixels for photo in aside],
        false_alarms=settings.false_alarms,
        sizes=settings.also_sizes,
        confidences=settings.also_confidences,
        draws=settings.draws,
        seed=seed,
        progress=progress,
    )
    clean = look_at(spread(aside, 2 * settings.trials), examiner.detector, progress)
    guard, victims = Guard(examiner, calibration), spread(victims_of(clean, examiner.protected), settings.trials)
    report = measure(guard, victims, trained.test_patch, seed, progress)
    report.notes += trained.notes
    if examiner.detector.final_boxes_only:
        report.notes.append("This detector gives only final boxes, so no probes or hardened copy could be trained.")
    if any(photo.source.is_video for photo in aside):
        report.false_alarm_bound = None
        report.notes.append("Frames of a video resemble each other, so they cannot bound the rate on other footage.")
    return guard, report


def _first_segmenter(settings: FitSettings, earlier: GuardFile | None) -> SegmenterWeights:
    if earlier and not settings.segmenter:
        return earlier.segmenter
    return SegmenterWeights.load(settings.segmenter or SHIPPED_SEGMENTER)


def _first_hardening(detector: Detector, protected: Sequence[int], earlier: GuardFile | None) -> Hardening | None:
    """The hardened copy of the earlier guard, or else of the starter, if it was made for these classes."""
    for known in (earlier, starter_for(detector)):
        if known and known.hardening and set(protected) <= set(detector.class_ids(known.header.protect)):
            return known.hardening
    return None


def _photos(data: Sequence[str | Path], detector: Detector, settings: FitSettings) -> tuple[list[Photo], list[Photo]]:
    """The photos to train on, and the photos to calibrate and measure on."""
    photos = load_photos(data, detector.resize, settings.max_photos)
    if len(photos) < MIN_PHOTOS:
        raise PatchcanaryError(f"fit needs at least {MIN_PHOTOS} different photos, and found {len(photos)}: give more")
    training, aside = split_photos(photos)
    # With no training the first group stays unused, since the earlier guard may have learned from them.
    return training if settings.trains else [], aside


def _refuse_to_overwrite(out: Path) -> None:
    if out.is_file() and out.suffix != ".guard":
        try:
            GuardFile.read(out)
        except PatchcanaryError:
            raise PatchcanaryError(f"{out} exists and is not a guard file: give --out another name") from None


def _require_victims(found: int, detector: Detector, protected: Sequence[int]) -> None:
    if found < MIN_VICTIMS:
        labels = " or ".join(detector.class_names[class_id] for class_id in protected)
        raise PatchcanaryError(
            f"fit needs at least {MIN_VICTIMS} clear views of a {labels} (score {VICTIM_CONFIDENCE} or more, "
            f"{VICTIM_HEIGHT:.0%} of the image's longer side tall), and the training half has {found}: add such photos"
        )
