"""Playing attacked clips and clean footage to each defence, and the tables that follow."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import get_args

from patchcanary.attacks.footage.clips import Condition
from patchcanary.bench.cache import ATTACKING, code_key, files_key
from patchcanary.bench.camera.clips import Attempt, ClipIndex, ClipMaker, clip_picture, conditions_of, described
from patchcanary.bench.defences.factories import failures_located
from patchcanary.bench.defences.registry import named_defences
from patchcanary.bench.material import read_cutouts, read_patches, video_files
from patchcanary.bench.preparing import Preparation
from patchcanary.bench.report.tables import Row
from patchcanary.bench.results import Measurement
from patchcanary.bench.statistics import most_per_hour, paired_test, rate_columns
from patchcanary.core.defence import Defence
from patchcanary.core.errors import PatchcanaryError
from patchcanary.gradients.workspace import digest
from patchcanary.guard.guard import Guard
from patchcanary.media.clips import decode_h264, timed_frames
from patchcanary.protocol.playback import FPS, ClipResult, play, play_attacked

Attempts = Mapping[Path, Attempt]
"""The attempts by the file of their clip, which exists if the attempt counts."""

log = logging.getLogger(__name__)


def measure_camera(prepare: Preparation) -> Measurement:
    """The tables `walkers`, `comparisons` and `incidents`. With no patch, the test videos are clean footage."""
    plan, guard = prepare.plan, prepare.chosen_guard()
    prepare = replace(prepare, detector=guard.detector)  # The guard file may set its size and confidence.
    defences, attempts = named_defences(plan.defences or ["guard"], guard, prepare), dict(_attempts(prepare, guard))
    counted = {file: attempt.truth for file, attempt in attempts.items() if attempt.truth}
    results: dict[str, dict[Path, ClipResult]] = {named.label: {} for named in defences}
    incidents, records, pictures = [], list[Row](), []
    for named in defences:
        with failures_located(named.name):
            for number, (file, truth) in enumerate(counted.items()):
                prepare.progress(f"Playing clips to {named.label}", number / len(counted))
                frames, attempt = decode_h264(file.read_bytes()), attempts[file]
                result = results[named.label][file] = play_attacked(named.defence, guard.detector, frames, truth)
                records.append(
                    {"defence": named.label, "clip": str(file), "patch": attempt.patch} | result.model_dump()
                )
                if named is defences[0]:
                    pictures.append(clip_picture(frames, truth, result, f"{file.name}: {attempt.patch}"))
            for footage in plan.clean if plan.patches else [*plan.test, *plan.clean]:
                row, false_incidents = _play_clean(named.defence, footage, prepare)
                incidents.append({"defence": named.label} | row)
                records += [{"defence": named.label} | incident for incident in false_incidents]
    groups = _groups(attempts)
    walkers = [
        {"defence": label, "walker": walker, "condition": condition} | _walker_row(group, played)
        for label, played in results.items()
        for (walker, condition), group in groups.items()
    ]
    tables = {"walkers": walkers, "comparisons": list(_comparisons(groups, results)), "incidents": incidents}
    return Measurement(tables, records, pictures)


def _attempts(prepare: Preparation, guard: Guard) -> Iterator[tuple[Path, Attempt]]:
    """The attempts in the folders that were given, and those on the `test` videos, which are made if need be."""
    plan, folders = prepare.plan, [*map(Path, prepare.plan.clips)]
    if plan.test and plan.patches:
        videos, (patches, _), cutouts = video_files(plan.test), read_patches(plan.patches), read_cutouts(plan.cutouts)
        recipe = [*guard.protected], patches, cutouts, conditions_of(plan), plan.max_clips, plan.seed
        key = code_key(*ATTACKING, "bench/camera/clips.py"), prepare.hashes.detector, files_key(videos), recipe
        folders.append(folder := prepare.out / "clips" / digest(key))
        log.info("Reusing the clips in %s" if folder.exists() else "Making clips in %s", folder)
        ClipMaker(folder, guard.detector, *recipe).make(videos, prepare.progress)
    for folder in folders:
        if (index := ClipIndex.read(folder)).detector != described(guard.detector):
            raise PatchcanaryError(f"the clips in {folder} hide from {index.detector}: make others for this one")
        yield from ((folder / f"{name}.mp4", attempt) for name, attempt in index.attempts.items())


def _play_clean(defence: Defence, footage: str, prepare: Preparation) -> tuple[Row, list[Row]]:
    """The row of one video or folder of them, and each incident. Every video starts a new camera."""
    videos, seconds, incidents, notices = video_files([footage]), 0.0, list[Row](), 0
    for number, video in enumerate(videos):
        prepare.progress("Playing clean footage", number / len(videos))
        length = 0.0
        for response in play(defence, prepare.detector, timed_frames(video, FPS)):
            length, notices = response.time + 1 / FPS, notices + len(response.notices)
            incidents += [{"clean": str(video)} | incident.model_dump() for incident in response.incidents]
        seconds += length
    row = {"footage": footage, "videos": len(videos), "minutes": seconds / 60, "false_incidents": len(incidents)}
    return row | {"most_per_hour": most_per_hour(len(incidents), seconds), "notices": notices}, incidents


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
            if test := paired_test(
                [(group[file].scene, ours[file].caught, theirs[file].caught) for file in group if file in ours]
            ):
                yield {
                    "attack": walker,
                    "placement": condition,
                    "measure": "caught",
                    "defence": first,
                    "against": other,
                } | test
