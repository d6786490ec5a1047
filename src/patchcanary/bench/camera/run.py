"""Playing attacked clips and clean footage to each defence, and the tables that follow."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import get_args

from patchcanary.attacks.footage.clips import Condition
from patchcanary.attacks.footage.wearers import TrackedWearer
from patchcanary.bench.cache import ATTACKING, code_key, files_key
from patchcanary.bench.camera.clips import Attempt, ClipIndex, ClipMaker, clip_picture, conditions_of, described
from patchcanary.bench.camera.videos import VideoCache
from patchcanary.bench.defences.factories import failures_located
from patchcanary.bench.defences.registry import NamedDefence, named_defences
from patchcanary.bench.material import read_cutouts, read_patches, video_files
from patchcanary.bench.preparing import Preparation
from patchcanary.bench.report.tables import Row
from patchcanary.bench.results import Measurement
from patchcanary.bench.statistics import most_per_hour, paired_test, rate_columns
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.verdict import Defence
from patchcanary.detectors.base import Detector
from patchcanary.gradients.workspace import digest
from patchcanary.guard.guard import Guard
from patchcanary.media.sources import timed_frames
from patchcanary.media.video import decode_h264
from patchcanary.protocol.playback import FPS, ClipResult, Truth, play, play_attacked

Attempts = Mapping[Path, Attempt]
"""The attempts by the file of their clip, which exists if the attempt counts."""

log = logging.getLogger(__name__)


def measure_camera(prepare: Preparation) -> Measurement:
    """The tables `walkers`, `comparisons` and `incidents`. With no patch, the test videos are clean footage."""
    plan, guard = prepare.plan, prepare.chosen_guard()
    prepare = replace(prepare, detector=guard.detector)  # The guard file may set its size and confidence.
    defences, folders = named_defences(plan.defences or ["guard"], guard, prepare), _clip_folders(prepare, guard)
    attempts = read_attempts(folders, guard.detector)
    counted = {file: attempt.truth for file, attempt in attempts.items() if attempt.truth}
    results: dict[str, dict[Path, ClipResult]] = {named.label: {} for named in defences}
    incidents, records, pictures = [], list[Row](), []
    for named in defences:
        with failures_located(named.name):
            for number, (file, truth) in enumerate(counted.items()):
                prepare.progress(f"Playing clips to {named.label}", number / len(counted))
                played = VideoCache(file, prepare).played(named, truth, partial(_play_clip, file, truth))
                result = results[named.label][file] = ClipResult.model_validate(played)
                records.append({"defence": named.label, "clip": str(file), "patch": attempts[file].patch} | played)
                if named is defences[0]:
                    caption = f"{file.name}: {attempts[file].patch}"
                    pictures.append(clip_picture(decode_h264(file.read_bytes()), truth, result, caption))
            for footage in plan.clean if plan.patches else [*plan.test, *plan.clean]:
                row, false_incidents = _clean_row(named, footage, prepare)
                incidents.append({"defence": named.label} | row)
                records += [{"defence": named.label} | incident for incident in false_incidents]
    groups = _groups(attempts)
    walkers = [
        {"defence": label, "walker": walker, "condition": condition} | _walker_row(group, played)
        for label, played in results.items()
        for (walker, condition), group in groups.items()
    ]
    tables = {"walkers": walkers, "comparisons": list(_comparisons(groups, results)), "incidents": incidents}
    return Measurement(tables, records, pictures, {"name": guard.detector.name, "clips": [*map(str, folders)]})


def read_attempts(folders: Iterable[Path], detector: Detector) -> Attempts:
    """The attempts in these folders of clips. Raises if they were made for another detector."""
    attempts: dict[Path, Attempt] = {}
    for folder in folders:
        if (index := ClipIndex.read(folder)).detector != described(detector):
            raise PatchcanaryError(f"the clips in {folder} hide from {index.detector}: make others for this one")
        attempts |= {folder / f"{name}.mp4": attempt for name, attempt in index.attempts.items()}
    return attempts


def _clip_folders(prepare: Preparation, guard: Guard) -> list[Path]:
    """The folders that were given, and one of clips from the `test` videos, which are made if need be."""
    plan, folders = prepare.plan, [*map(Path, prepare.plan.clips)]
    if not (plan.test and plan.patches):
        return folders

    @cache
    def wearers_in(video: Path, most: int) -> list[TrackedWearer]:
        return VideoCache(video, prepare).wearers(guard.protected, most)

    videos, (patches, _), cutouts = video_files(plan.test), read_patches(plan.patches), read_cutouts(plan.cutouts)
    recipe = [*guard.protected], patches, cutouts, conditions_of(plan), plan.max_clips, plan.seed
    detector_key = prepare.hashes.detector, described(guard.detector)
    key = code_key(*ATTACKING, "bench/camera/clips.py"), detector_key, files_key(videos), recipe
    folder = prepare.out / "clips" / digest(key)
    log.info("Reusing the clips in %s" if folder.exists() else "Making clips in %s", folder)
    ClipMaker(folder, guard.detector, wearers_in, *recipe).make(videos, prepare.progress)
    return [*folders, folder]


def _play_clip(file: Path, truth: Truth, defence: Defence, detector: Detector) -> Row:
    return play_attacked(defence, detector, decode_h264(file.read_bytes()), truth).model_dump()


def _play_clean(video: Path, defence: Defence, detector: Detector) -> Row:
    """A defence's results on one clean video, which it sees as a new camera."""
    result: Row = {"seconds": 0.0, "incidents": [], "notices": 0, "unchecked_frames": 0, "highest_evidence": None}
    for response in play(defence, detector, timed_frames(video, FPS)):
        result["seconds"], result["highest_evidence"] = response.time + 1 / FPS, response.highest_evidence
        result["incidents"] += [incident.model_dump() for incident in response.incidents]
        result["notices"] += len(response.notices)
        result["unchecked_frames"] += response.verdict.status == "unchecked"
    return result


def _clean_row(named: NamedDefence, footage: str, prepare: Preparation) -> tuple[Row, list[Row]]:
    """The row of `incidents` for one video or folder of them, and a record of each incident."""
    videos, results = video_files([footage]), {}
    for number, video in enumerate(videos):
        prepare.progress(f"Playing clean footage to {named.label}", number / len(videos))
        results[video] = VideoCache(video, prepare).played(named, "clean", partial(_play_clean, video))
    records = [{"clean": str(video)} | start for video, result in results.items() for start in result["incidents"]]
    seconds, notices, unchecked, evidence = (
        [result[key] for result in results.values() if result[key] is not None]
        for key in ("seconds", "notices", "unchecked_frames", "highest_evidence")
    )
    return {
        "footage": footage,
        "videos": len(videos),
        "minutes": sum(seconds) / 60,
        "false_incidents": len(records),
        "most_per_hour": most_per_hour(len(records), sum(seconds)),
        "highest_evidence": max(evidence, default=None),
        "notices": sum(notices),
        "unchecked_frames": sum(unchecked),
    }, records


def _groups(attempts: Attempts) -> dict[tuple[str, str], Attempts]:
    """The attempts by walker and condition. Cut-outs are easier to catch, so they are never pooled with real people."""
    groups: dict[tuple[str, str], Attempts] = {}
    for walker in sorted({attempt.walker for attempt in attempts.values()}):
        own = {file: attempt for file, attempt in attempts.items() if attempt.walker == walker}
        conditions = sorted({attempt.condition for attempt in own.values()}, key=get_args(Condition).index)
        for condition in [*conditions, "all"] if len(conditions) > 1 else conditions:
            groups[walker, condition] = {file: own[file] for file in own if condition in ("all", own[file].condition)}
    return groups


def _walker_row(attempts: Attempts, played: Mapping[Path, ClipResult]) -> Row:
    results = [(attempt.scene, played[file]) for file, attempt in attempts.items() if file in played]
    delays = [result.delay for _, result in results if result.delay is not None]
    causes = Counter(result.on_walker[0].cause for _, result in results if result.caught)
    return rate_columns(
        attack_success=((attempt.scene, attempt.outcome == "hidden") for attempt in attempts.values()),
        occluded=((attempt.scene, attempt.outcome == "occluded") for attempt in attempts.values()),
        caught=((scene, result.caught) for scene, result in results),
        one_incident=((scene, len(result.on_walker) == 1) for scene, result in results),
        reported=((scene, result.caught or result.noticed) for scene, result in results),
        given_back=((scene, frame) for scene, result in results for frame in result.given_back),
    ) | {
        "median_delay": median(delays) if delays else None,
        "longest_delay": max(delays, default=None),
        "incidents_elsewhere": sum(len(result.elsewhere) for _, result in results),
        "causes": ", ".join(f"{cause} {count}" for cause, count in causes.most_common()),
    }


def _comparisons(
    groups: Mapping[tuple[str, str], Attempts], results: dict[str, dict[Path, ClipResult]]
) -> Iterator[Row]:
    """The first defence against each other one, on the same clips."""
    (first, ours), *others = results.items()
    for other, theirs in others:
        for (walker, condition), group in groups.items():
            pairs = [(group[file].scene, ours[file].caught, theirs[file].caught) for file in group if file in ours]
            if test := paired_test(pairs):
                names = {"attack": walker, "placement": condition, "measure": "caught"}
                yield names | {"defence": first, "against": other} | test
