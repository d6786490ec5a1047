"""`bench --camera`: attacked walkers and false incidents, by the camera protocol."""

import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from patchcanary.attacks.footage.clips import CONDITIONS, REAL_CONDITIONS, Condition
from patchcanary.bench.cache import ATTACKING, code_key, detector_key, files_key
from patchcanary.bench.camera.clips import ClipIndex, ClipMaker, Walker, described
from patchcanary.bench.camera.walkers import Played, comparison_rows, walker_pictures, walker_rows
from patchcanary.bench.defences.factories import failures_located
from patchcanary.bench.defences.registry import check_name, named_defence
from patchcanary.bench.defences.variants import GUARD
from patchcanary.bench.material import read_cutouts, read_patches, video_files
from patchcanary.bench.plan import BenchPlan, Load
from patchcanary.bench.preparing import Preparation
from patchcanary.bench.report.page import Picture
from patchcanary.bench.results import Row, require_own_folder, write_results
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.core.progress import Progress, no_progress
from patchcanary.gradients.workspace import digest
from patchcanary.guard.guard import Guard
from patchcanary.media.clips import decode_h264, timed_frames
from patchcanary.protocol.playback import FPS, PerFrame, Watcher, most_per_hour, play, play_attacked

log = logging.getLogger(__name__)

_USUAL_ON_REAL_PEOPLE = "patch", "garment"


def run_camera(plan: BenchPlan, load: Load, out: Path, progress: Progress = no_progress) -> dict[str, Any]:
    """Play attacked clips and clean footage to each defence, and write the tables of walkers and incidents."""
    if not (plan.test or plan.clips or plan.clean):
        raise PatchcanaryError("there is nothing to play: give videos with --test or --clean, or give --clips")
    require_own_folder(out, "camera")
    tables: dict[str, list[Row]] = {"walkers": [], "comparisons": [], "incidents": []}
    lines, gallery = [], list[Picture]()
    for name in plan.detector_names:
        prepare = Preparation.of(plan, load(name), name, out, progress)
        watchers = watchers_of(guard := prepare.chosen_guard(), prepare)
        folders = [*map(Path, plan.clips), *_made_clips(plan, guard, name, out, progress)]
        played: dict[str, list[Played]] = {}
        for defence, watcher in watchers.items():
            with failures_located(defence):
                played[defence] = [it for folder in folders for it in _play_clips(watcher, folder, progress)]
                clean = [_false_incidents(watcher, footage, progress) for footage in plan.clean]
            own = {"detector": guard.detector.name, "defence": defence}
            tables["walkers"] += [own | row for row in walker_rows(played[defence])]
            counted = [(file, it.patch, result) for file, it, result in played[defence] if result]
            lines += [own | {"clip": file, "patch": patch} | result.model_dump() for file, patch, result in counted]
            for row, incidents in clean:
                tables["incidents"].append(own | row)
                lines += [own | it for it in incidents]
        tables["comparisons"] += [{"detector": guard.detector.name} | row for row in comparison_rows(played)]
        first = next(iter(played))
        gallery += walker_pictures(played[first], first)
    results = write_results(out, "camera", {"plan": plan.model_dump()}, tables, gallery)
    write_atomically(out / "records.jsonl", "".join(json.dumps(line) + "\n" for line in lines).encode())
    return results


def watchers_of(guard: Guard, prepare: Preparation) -> dict[str, Watcher]:
    """The plan's defences by name, on the guard's detector and classes. With none, the guard."""
    watchers: dict[str, Watcher] = {}
    for name in prepare.plan.defences or [GUARD]:
        check_name(name)
        defence = named_defence(name, guard, replace(prepare, detector=guard.detector)).defence
        if isinstance(defence, Guard):
            defence.seed = prepare.plan.seed
        watchers[name] = defence if isinstance(defence, Guard) else PerFrame(guard.detector, defence)
    return watchers


def _made_clips(plan: BenchPlan, guard: Guard, name: str | None, out: Path, progress: Progress) -> list[Path]:
    """The folder of the clips that are made from the `test` videos, if there are any."""
    if not plan.test:
        return []
    conditions = _conditions_of(plan)
    videos, (patches, _), cutouts = video_files(plan.test), read_patches(plan.patches), read_cutouts(plan.cutouts)
    inputs = files_key(videos), patches, cutouts, conditions, list(guard.protected), plan.max_clips, plan.seed
    folder = out / "clips" / digest((code_key(ATTACKING), detector_key(guard.detector, name), inputs))
    log.info("Reusing the clips in %s" if folder.exists() else "Making clips in %s", folder)
    maker = ClipMaker(folder, guard.detector, guard.protected, patches, cutouts, conditions, plan.max_clips, plan.seed)
    maker.make(videos, progress)
    return [folder]


def _conditions_of(plan: BenchPlan) -> dict[Walker, list[Condition]]:
    """The conditions for each kind of walker. Cut-outs, if there are any, take over the field conditions."""
    for_cutouts = CONDITIONS if plan.cutouts else ()
    for_real = [name for name in REAL_CONDITIONS if name == "garment" or name not in for_cutouts]
    possible = dict.fromkeys([*for_real, *for_cutouts])
    if impossible := [name for name in plan.conditions if name not in possible]:
        advice = f"choose from {', '.join(possible)}" + ", or give --cutouts" * (not plan.cutouts)
        raise PatchcanaryError(f"these walkers have no condition {impossible[0]!r}: {advice}")
    return {
        "tracked": [name for name in for_real if name in (plan.conditions or _USUAL_ON_REAL_PEOPLE)],
        "cut-out": [name for name in for_cutouts if name in (plan.conditions or CONDITIONS)],
    }


def _play_clips(watcher: Watcher, folder: Path, progress: Progress) -> Iterator[Played]:
    index = ClipIndex.read(folder)
    if index.detector != described(watcher.detector):
        raise PatchcanaryError(f"the clips in {folder} hide from {index.detector}: make others for this one")
    for number, (name, attempt) in enumerate(index.attempts.items()):
        progress("Playing clips", number / len(index.attempts))
        file = folder / f"{name}.mp4"
        result = play_attacked(watcher, decode_h264(file.read_bytes()), attempt.truth) if attempt.truth else None
        yield str(file), attempt, result


def _false_incidents(watcher: Watcher, footage: str, progress: Progress) -> tuple[Row, list[dict[str, Any]]]:
    """The row of one video or folder of them, and each incident. Every video starts a new camera."""
    videos, seconds, incidents, notices = video_files([footage]), 0.0, [], 0
    for number, video in enumerate(videos):
        progress("Playing clean footage", number / len(videos))
        playback = play(watcher, timed_frames(video, FPS))
        seconds += playback.seconds + 1 / FPS
        notices += sum(len(answer.notices) for answer in playback.answers)
        incidents += [{"clean": str(video)} | it.model_dump() for it in playback.incidents]
    row = {"footage": footage, "videos": len(videos), "minutes": seconds / 60, "false_incidents": len(incidents)}
    return row | {"most_per_hour": most_per_hour(len(incidents), seconds), "notices": notices}, incidents
