"""Remake assets/scoring.json: python scripts/make_scoring.py DATA MODELS WORK frames|tracks

DATA and MODELS are as for make_assets.sh. `frames` fits the scoring of single frames, with the starters' copies, probes
and segmenter. `tracks` records what the monitor observes in clean and attacked footage, with the starters' thresholds,
and fits the sequential test on that replay. WORK keeps the recordings, so a second run of either takes seconds.
"""

import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from scoring_cases import ON_FOOTAGE, ON_PHOTOS, Case, Cases

from patchcanary import Detector, Guard, load_detector
from patchcanary.attacks.clips import attack_walk
from patchcanary.attacks.shipped import shipped_patches
from patchcanary.attacks.wearers import TrackedWearer, find_wearers
from patchcanary.evaluation.camera import FPS
from patchcanary.evaluation.protocol import HIDDEN_IOU, RESTORED_IOU, is_on
from patchcanary.fitting.replay import Recording, fit_sequential_test, record
from patchcanary.fitting.scoring import Example, fit_scorings
from patchcanary.guard.evidence import Evidence
from patchcanary.guard.examiner import Examiner
from patchcanary.guard.scoring import SHIPPED_SCORING, ShippedScoring
from patchcanary.media.clips import timed_frames
from patchcanary.ops import boxes as geometry

SHARES = {"yolov8n": 1.0, "yolo11n": 0.3}
"""Of the cases, for each detector."""
WITHOUT_COPY = 3
"""One case in this many is examined with no copy too."""
CAMERAS = (("yolov8n", 640, 0.25), ("yolov8n", 640, 0.5), ("yolo11n", 320, 0.25))
CLEAN_SECONDS = 20


def cached(path: Path, make: Callable[[], Iterable[Any]]) -> list[Any]:
    if not path.exists():
        path.write_bytes(pickle.dumps(list(make())))
    return pickle.loads(path.read_bytes())


def wearers_in(data: Path, detector: Detector, work: Path) -> list[TrackedWearer]:
    videos = sorted(data.glob("footage/dev/*.mp4"))
    found = (wearer for video in videos for wearer in islice(find_wearers(video, detector, [0]), 4))
    return cached(work / "wearers.pickle", lambda: found)


def case_makers(data: Path, detector: Detector, share: float, work: Path) -> dict[str, Callable[[], Iterable[Case]]]:
    cases = Cases(data, detector, share)
    makers = {kind: partial(cases.attacked_photos, kind) for kind in ON_PHOTOS}
    return {"clean": cases.clean, **makers, "footage": lambda: cases.attacked_footage(wearers_in(data, detector, work))}


def examples_of(examiner: Examiner, cases: Iterable[Case], name: str) -> Iterator[Example]:
    """Every suspect of a clean frame, and those on an attacked frame's victim, through all the rounds."""
    rng = np.random.default_rng(0)
    for number, case in enumerate(cases):
        sized = replace(examiner, detector=examiner.detector.with_settings(size=case.size))
        [frame] = sized.searched(sized.frames([case.scene], [rng]), sized.available)
        suspects = [
            each for each in sized.find_suspects(frame) if not case.victim or is_on(case.victim, each.patch.box)
        ]
        for evidence in sized.examine([frame], [suspects], sized.available, is_worth_recording)[0]:
            is_attack = case.victim is not None
            yield Example(f"{case.kind}/{name}/{number}", is_attack, evidence.history, is_real(evidence, case))


def is_worth_recording(evidence: Evidence) -> bool:
    """No screen would pass a suspect of which the first round showed nothing at all."""
    features = evidence.history[0]
    return features["found"] > 0.4 or features["canary_loss"] > 1 or evidence.suspect.has_mask


def is_real(evidence: Evidence, case: Case) -> bool | None:
    """Whether a sighting is of a person, where the case tells."""
    sighting = evidence.sighting.boxes
    if len(sighting) and case.labels is not None:
        return bool(geometry.iou(sighting, case.labels).max(initial=0) >= HIDDEN_IOU)
    is_victim = case.victim and geometry.iou(sighting, case.victim.box[None]).max(initial=0) >= RESTORED_IOU
    return True if is_victim else None


def fit_frames(data: Path, models: Path, work: Path) -> dict[str, dict[str, object]]:
    with_copy: list[Example] = []
    without_copy: list[Example] = []
    for model, share in SHARES.items():
        examiner = Guard.load(load_detector(models / f"{model}.pt", runtime="onnxruntime")).examiner
        for kind, make in case_makers(data, examiner.detector, share, work).items():
            name = f"{model}-{kind}"
            cases = cached(work / f"{name}.cases", make)
            with_copy += cached(work / f"{name}.copy", partial(examples_of, examiner, cases, name))
            plain = partial(examples_of, replace(examiner, copy=None), cases[::WITHOUT_COPY], f"{name}-plain")
            without_copy += cached(work / f"{name}.plain", plain)
    # Without a copy nothing stops an informed attack, and to fit on one would only cost the others their recall.
    uninformed = [example for example in with_copy + without_copy if "aware" not in example.frame]
    return {
        "with_copy": {"scorings": fit_scorings(with_copy, has_copy=True)},
        "without_copy": {"scorings": fit_scorings(uninformed, has_copy=False)},
    }


def attacked_recordings(guard: Guard, wearers: list[TrackedWearer]) -> Iterator[Recording]:
    """Each wearer in one attack, if their clip counts."""
    attacks = cycle((kind, condition, cycle(names)) for kind, (condition, names) in ON_FOOTAGE.items())
    for seed, (wearer, (kind, condition, names)) in enumerate(zip(wearers, attacks, strict=False)):
        patch = shipped_patches()[f"yolov8n-{next(names)}"]
        if clip := attack_walk(wearer.walk(), patch, guard.detector, condition=condition, seed=seed)[1]:
            frames = ((pixels, number / FPS) for number, pixels in enumerate(clip.frames))
            yield record(guard, frames, f"{kind}/{wearer.video.stem}", clip.truth)


def clean_recordings(guard: Guard, videos: list[Path]) -> Iterator[Recording]:
    for video in videos:
        yield record(guard, islice(timed_frames(video, FPS), CLEAN_SECONDS * FPS), video.stem)


def fit_tracks(data: Path, models: Path, work: Path) -> dict[str, dict[str, object]]:
    recordings: list[Recording] = []
    videos = sorted(data.glob("footage/dev/*.mp4"))
    # A third of the lab's many clips is enough for one room.
    videos = [video for number, video in enumerate(videos) if "lab_shop" not in video.stem or number % 3 == 0]
    for number, (model, size, confidence) in enumerate(CAMERAS):
        detector = load_detector(models / f"{model}.pt", runtime="onnxruntime", size=size, confidence=confidence)
        guard, name = Guard.load(detector, seed=0), f"{model}-{size}-{confidence}"
        recordings += cached(work / f"{name}.clean", partial(clean_recordings, guard, videos))
        if number == 0:
            wearers = wearers_in(data, detector, work)
            recordings += cached(work / f"{name}.attacked", partial(attacked_recordings, guard, wearers))
    test = fit_sequential_test(recordings)
    return {"with_copy": {"sequential_test": test}, "without_copy": {"sequential_test": test}}


def main(data: str, models: str, work: str, step: str) -> None:
    Path(work).mkdir(exist_ok=True)
    fitted = {"frames": fit_frames, "tracks": fit_tracks}[step](Path(data), Path(models), Path(work))
    shipped = ShippedScoring.model_validate_json(SHIPPED_SCORING.read_bytes())
    updated = {name: getattr(shipped, name).model_copy(update=parts) for name, parts in fitted.items()}
    SHIPPED_SCORING.write_text(ShippedScoring(**updated).model_dump_json(indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
