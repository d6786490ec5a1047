"""Fit the scoring and the starters' thresholds: python scripts/make_scoring.py DATA MODELS WORK STEP [STARTER]

DATA and MODELS are as for make_assets.sh. WORK keeps what was recorded, so `frames` and `tracks` are quick the second
time. The steps, in their order:

frames      Fit the scoring of single frames, with the starters' copies, probes and segmenter.
thresholds  Put that scoring in a STARTER, and set its false-alarm rate.
tracks      Record what the monitor observes in clean and attacked footage, and fit the sequential test on that replay.
"""

import copy
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from figures import as_function
from measure_serve import frigate_crops
from scoring_cases import ON_PHOTOS, Attacks, Case, Cases, shipped_attacks
from train_informed import train

from patchcanary import Detector, Guard, load_detector
from patchcanary.attacks.footage.clips import attack_walk
from patchcanary.attacks.footage.walks import TrackedWearer, find_wearers
from patchcanary.attacks.patch_files import shipped_patches
from patchcanary.attacks.reusable.training import Preset
from patchcanary.core.files import ASSETS
from patchcanary.core.progress import no_progress
from patchcanary.fitting.scoring.calibrating import calibrate
from patchcanary.fitting.scoring.regression import Example, fit_presence, fit_scorings
from patchcanary.fitting.scoring.replay import Recording, fit_sequential_test, record
from patchcanary.guard.calibration import Calibration
from patchcanary.guard.evidence import Evidence
from patchcanary.guard.examiner import Examiner
from patchcanary.guard.file import GuardFile
from patchcanary.guard.matching import STARTERS
from patchcanary.guard.scoring import SHIPPED_SCORING, ShippedScoring, shipped_scoring
from patchcanary.guard.settings import GuardSettings
from patchcanary.media.images import read_picture
from patchcanary.media.sources import spread, timed_frames
from patchcanary.media.video import decode_h264
from patchcanary.ops import boxes as geometry
from patchcanary.protocol.playback import FPS, Truth
from patchcanary.protocol.trials import HIDDEN_IOU, RESTORED_IOU, is_on
from patchcanary.repair.segmenter import Segmenter

RUNTIME = {"runtime": "openvino", "half": True}
SHARES = {"yolov8n": 1.0, "yolo11n": 0.2}
"""Of the cases, for each detector."""
WITHOUT_COPY = 3
"""One case in this many is examined with no copy too."""
CAMERAS = {("yolov8n", 640, 0.25): 70, ("yolov8n", 640, 0.5): 15, ("yolo11n", 320, 0.25): 15}
"""The seconds of each clean video that are recorded, for a detector, its size and its confidence."""
OTHER_SECONDS = 70
"""The same for each detector that gives only its final boxes."""
MORE_GARMENTS = (
    "yolo11n-muted",
    *(f"yolov8n-{name}" for name in ("bear", "coarse", "smooth", "muted", "plain", "fine")),
)
INFORMED_MINUTES = 6
FAMILIARITY = 0.3, 1.3
FASHION_PHOTOS, CROPPED_FRAMES, DETR_PHOTOS = 190, 20, 80
Clip = tuple[str, bytes, Truth]
"""A name, an MP4 file's content, and where its wearer is."""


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
    wearers = partial(wearers_in, data, detector, work)
    makers |= {"footage": lambda: cases.attacked_footage(wearers(), shipped_attacks())}
    return {
        "clean": cases.clean,
        **makers,
        "informed": lambda: cases.attacked_footage(wearers(), informed(wearers(), detector, work)),
    }


def informed(wearers: list[TrackedWearer], detector: Detector, work: Path) -> Attacks:
    """A garment that is trained on the footage against the first starter. It is stronger than the one that ships."""
    if not (path := work / "informed.png").exists():
        preset = Preset(method="garment", picture=ASSETS / "patches" / "yolov8n-aware-garment.png", heights=(70, 300))
        train(Guard.load(detector.name, half=True), wearers, preset, INFORMED_MINUTES, "all", path)
    return {"real aware on footage": ("garment", [read_picture(path)])}


def less_sure(segmenter: Segmenter, familiarity: float) -> Segmenter:
    """The segmenter with its maps scaled by `familiarity`, in 0..1."""
    other = copy.copy(segmenter)
    other.on_windows = lambda images: [familiarity * found for found in segmenter.on_windows(images)]
    return other


def examples_of(examiner: Examiner, cases: Iterable[Case], name: str) -> Iterator[Example]:
    """Every suspect of a clean frame, and those on an attacked frame's victim, through all the rounds.

    The segmenter and the copy's dressed score know our own attacks far better than other people's. So for most
    attacks they are weakened at random, or the scoring would rest on them alone.
    """
    rng = np.random.default_rng(0)
    for number, case in enumerate(cases):
        familiarity = min(rng.uniform(*FAMILIARITY), 1) if case.victim else 1
        detector, segmenter = (
            examiner.detector.with_settings(size=case.size),
            less_sure(examiner.segmenter, familiarity),
        )
        sized = replace(examiner, detector=detector, segmenter=segmenter)
        [frame] = sized.searched(sized.frames([case.scene], [rng]), sized.available)
        suspects = [
            suspect
            for suspect in sized.find_suspects(frame)
            if not case.victim or is_on(case.victim, suspect.patch.box)
        ]
        for evidence in sized.examine([frame], [suspects], sized.available, is_worth_recording)[0]:
            kept = (1 + familiarity) / 2
            history = [features | {"dressed": kept * features["dressed"]} for features in evidence.history]
            label = f"{case.kind}/{name}/{number}"
            yield Example(label, case.victim is not None, history, is_real(evidence, case), "aware" in case.kind)


def is_worth_recording(evidence: Evidence) -> bool:
    """No screen would pass a suspect of which the first round showed nothing at all."""
    features = evidence.history[0]
    return features["found"] > 0.4 or features["canary_loss"] > 2 or evidence.suspect.has_mask


def is_real(evidence: Evidence, case: Case) -> bool | None:
    """Whether a sighting is of a person, where the case tells."""
    sighting = evidence.sighting.boxes
    if len(sighting) and case.labels is not None:
        return bool(geometry.iou(sighting, case.labels).max(initial=0) >= HIDDEN_IOU)
    is_victim = case.victim and geometry.iou(sighting, case.victim.box[None]).max(initial=0) >= RESTORED_IOU
    return True if is_victim else None


def fit_frames(data: Path, models: Path, work: Path) -> None:
    with_copy: list[Example] = []
    without_copy: list[Example] = []
    for model, share in SHARES.items():
        examiner = Guard.load(load_detector(models / f"{model}.pt", **RUNTIME)).examiner
        for kind, make in case_makers(data, examiner.detector, share, work).items():
            name = f"{model}-{kind}"
            cases = cached(work / f"{name}.cases", make)
            with_copy += cached(work / f"{name}.copy", partial(examples_of, examiner, cases, name))
            examine = partial(examples_of, replace(examiner, copy=None), cases[::WITHOUT_COPY], f"{name}-plain")
            without_copy += cached(work / f"{name}.plain", examine)
    # Without a copy nothing stops an informed attack, and to fit on one would only cost the others their recall.
    uninformed = [example for example in with_copy + without_copy if not example.is_informed]
    # With a copy the first round has no second look, so those examples would teach that real objects score 0 in one.
    presence = {"presence": fit_presence(without_copy)}
    plain = {name: own.model_copy(update=presence) for name, own in fit_scorings(uninformed, has_copy=False).items()}
    scorings = fit_scorings(with_copy, has_copy=True), plain
    update_shipped(*({"scorings": scoring} for scoring in scorings))


def update_shipped(with_copy: dict[str, object], without_copy: dict[str, object]) -> None:
    """Replace these fields of assets/scoring.json."""
    shipped = ShippedScoring(
        with_copy=shipped_scoring(has_copy=True).model_copy(update=with_copy),
        without_copy=shipped_scoring(has_copy=False).model_copy(update=without_copy),
    )
    SHIPPED_SCORING.write_text(shipped.model_dump_json(indent=1) + "\n")
    shipped_scoring.cache_clear()


def set_thresholds(data: Path, models: Path, work: Path, starter: str) -> None:
    """Calibrate on equal parts of photos, street fashion and footage, and on some of Frigate's crops.

    A video gives only two frames, because the bound on the rate counts each picture as a scene of its own.
    """
    path, is_yolo = STARTERS / f"{starter}.guard", starter in SHARES
    detector = load_detector(models / f"{starter}.pt", **RUNTIME) if is_yolo else load_detector()
    examiner = replace(GuardFile.read(path).examiner_for(detector), settings=GuardSettings())
    cases = Cases(data, examiner.detector, fashion_photos=FASHION_PHOTOS)
    photos = [photo.pixels for photo in cases.photos]
    photos += spread(list(cases.footage(frames_of_a_video=2)), len(photos) // 2)
    if is_yolo:
        photos += [crop.pixels for crop in frigate_crops(detector, "dev", CROPPED_FRAMES, attacked=False, data=data)]
    wide = {"false_alarms": 0.015, "sizes": [320], "confidences": [0.5, 0.7]}
    photos, settings = (photos, wide) if is_yolo else (spread(photos, DETR_PHOTOS), {"false_alarms": 0.03})
    write_starter(
        path, GuardFile.of(examiner, calibrate(examiner, photos, seed=0, progress=no_progress, **settings), {})
    )


def write_starter(path: Path, starter: GuardFile) -> None:
    starter.write(path)
    path.chmod(0o644)


def attacked_clips(detector: Detector, wearers: list[TrackedWearer], attacks: Attacks) -> Iterator[Clip]:
    """Each wearer in one attack, if their clip counts."""
    turns = cycle((kind, condition, cycle(patches)) for kind, (condition, patches) in attacks.items())
    for seed, (wearer, (kind, condition, patches)) in enumerate(zip(wearers, turns, strict=False)):
        if clip := attack_walk(wearer.walk(), next(patches), detector, condition=condition, seed=seed)[1]:
            yield f"{kind}/{wearer.video.stem}", clip.video, clip.truth


def attacked_recordings(guard: Guard, clips: list[Clip]) -> Iterator[Recording]:
    """A guard with no copy leans on the segmenter, which is weakened at random as in `examples_of`."""
    rng, examiner = np.random.default_rng(0), guard.examiner
    for name, video, truth in clips:
        segmenter = less_sure(examiner.segmenter, 1 if examiner.copy else min(rng.uniform(*FAMILIARITY), 1))
        frames = ((pixels, number / FPS) for number, pixels in enumerate(decode_h264(video)))
        yield record(Guard(replace(examiner, segmenter=segmenter), guard.calibration, seed=0), frames, name, truth)


def clean_recordings(guard: Guard, videos: list[Path], seconds: int) -> Iterator[Recording]:
    for video in videos:
        yield record(guard, islice(timed_frames(video, FPS), seconds * FPS), video.stem)


def guards_of(models: Path, *, has_copy: bool) -> Iterator[tuple[str, Guard, int]]:
    """The guards that watch the footage, each with a name and the seconds that it watches of each clean video."""
    for (model, size, confidence), seconds in CAMERAS.items():
        detector = load_detector(models / f"{model}.pt", size=size, confidence=confidence, **RUNTIME)
        guard = Guard.load(detector, seed=0)
        if not has_copy:
            plain = Calibration(fitted=shipped_scoring(has_copy=False))
            guard = Guard(replace(guard.examiner, copy=None), plain, seed=0)
        yield f"{model}-{size}-{confidence}-{has_copy}", guard, seconds
    if not has_copy:
        yolo = load_detector(models / "yolov8n.pt", **RUNTIME)
        ssd = load_detector(models / "ssd_mobilenet_v1.tflite", names=str(models / "ssd_mobilenet_v1_labelmap.txt"))
        yield "yolov8n-640-0.25-function", Guard.load(as_function(yolo), seed=0), OTHER_SECONDS
        # Most development wearers are large, which would teach that a small suspect is never an attack.
        yield "yolov8n-352-0.25-function", Guard.load(as_function(yolo.with_settings(size=352)), seed=0), 0
        yield "ssd", Guard.load(ssd, seed=0), OTHER_SECONDS


def recordings_of(data: Path, models: Path, work: Path, *, has_copy: bool) -> Iterator[Recording]:
    videos = sorted(data.glob("footage/dev/*.mp4"))
    # A third of the lab's many clips is enough for one room.
    videos = [video for number, video in enumerate(videos) if "lab_shop" not in video.stem or number % 3 == 0]
    detector = load_detector(models / "yolov8n.pt", **RUNTIME)
    wearers, patches = wearers_in(data, detector, work), shipped_patches()
    uninformed = {kind: attack for kind, attack in shipped_attacks().items() if "aware" not in kind}
    garments: Attacks = {"real garment": ("garment", [patches[name] for name in MORE_GARMENTS])}
    # Without a copy nothing stops an informed garment, so more of the other kind take its place.
    parts = {"informed": informed(wearers, detector, work)} if has_copy else {"garments": garments}
    parts["uninformed"] = uninformed

    def clips_at(size: int) -> list[Clip]:
        make = partial(attacked_clips, detector.with_settings(size=size), wearers)
        return [clip for part in parts for clip in cached(work / f"{part}-{size}.clips", partial(make, parts[part]))]

    for name, guard, seconds in guards_of(models, has_copy=has_copy):
        yield from cached(work / f"{name}.clean", partial(clean_recordings, guard, videos, seconds))
        if (guard.detector.name, guard.detector.confidence) == (detector.name, detector.confidence):
            clips = clips_at(guard.detector.size)
            yield from cached(work / f"{name}.attacked", partial(attacked_recordings, guard, clips))


def fit_tracks(data: Path, models: Path, work: Path) -> None:
    with_copy, plain = (
        fit_sequential_test(list(recordings_of(data, models, work, has_copy=has_copy)), has_copy=has_copy)
        for has_copy in (True, False)
    )
    threshold = Guard.load(models / "yolov8n.pt").rule.threshold
    with_copy = with_copy.model_copy(update={"guard_threshold": threshold})
    update_shipped({"sequential_test": with_copy}, {"sequential_test": plain})
    store_sequential_tests()


def store_sequential_tests() -> None:
    """Put the shipped sequential test in each starter."""
    for path in STARTERS.glob("*.guard"):
        starter = GuardFile.read(path)
        test = {"sequential_test": shipped_scoring(has_copy=bool(starter.hardening)).sequential_test}
        calibration = starter.header.calibration
        calibration = calibration.model_copy(update={"fitted": calibration.fitted.model_copy(update=test)})
        write_starter(path, replace(starter, header=starter.header.model_copy(update={"calibration": calibration})))


def main(data: str, models: str, work: str, step: str, *starter: str) -> None:
    Path(work).mkdir(exist_ok=True)
    steps = {"frames": fit_frames, "thresholds": set_thresholds, "tracks": fit_tracks}
    steps[step](Path(data), Path(models), Path(work), *starter)


if __name__ == "__main__":
    main(*sys.argv[1:])
