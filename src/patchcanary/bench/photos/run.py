"""The protocol on photos: detectors x attacks x defences."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from patchcanary.bench.material import CLEAN
from patchcanary.bench.photos.conditions import CENTRED
from patchcanary.bench.photos.records import Record
from patchcanary.bench.photos.runner import PhotoResult, Runner
from patchcanary.bench.photos.tables import tables_of
from patchcanary.bench.photos.workers import Job, results_of
from patchcanary.bench.plan import BenchPlan, Load
from patchcanary.bench.preparing import Preparation
from patchcanary.bench.report.page import CAUGHT, FALSE_ALARM, MISSED, PICTURES, Picture
from patchcanary.bench.results import Row, require_own_folder, write_results
from patchcanary.bench.tracks import track_rows
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.core.progress import Progress, no_progress
from patchcanary.gradients.workspace import digest
from patchcanary.media.photos import spread
from patchcanary.ops import boxes as geometry

log = logging.getLogger(__name__)


def run_photos(
    plan: BenchPlan,
    load: Load,
    out: Path,
    progress: Progress = no_progress,
    *,
    ray: str | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Write every output into `out`. What an earlier run there worked out is reused, if nothing in it has changed."""
    if not (plan.test or plan.clean or plan.tracks):
        raise PatchcanaryError("there is nothing to test on: give photos with --test")
    if plan.test and not plan.has_attack:
        log.info("With no attack, only false alarms are counted. For our own patches, give --patch shipped")
    require_own_folder(out, "photos")
    tables: dict[str, list[Row]] = defaultdict(list)
    tables["tracks"] = track_rows(Path(plan.tracks), plan, progress) if plan.tracks else []
    lines, gallery, provenance = [], list[Picture](), []
    for name in plan.detector_names if plan.test or plan.clean else ():
        prepare = Preparation.of(plan, load(name), name, out, progress)
        runner = Runner(prepare)
        job = Job(plan, name, load, out, prepare.detector_hash, prepare.training_hash, prepare.run_id)
        results = []
        for result in results_of(runner, job, ray=ray, workers=workers):
            results.append(result)
            progress(f"Testing {runner.detector.name}", len(results) / len(runner.material.photos))
        results.sort(key=lambda it: it.index)
        records = [record for result in results for record in result.records]
        _check_coverage(plan, records)
        is_ambiguous = [Path(it).name for it in plan.detectors].count(runner.detector.name) > 1
        own = {"detector": name if is_ambiguous else runner.detector.name}
        defences = [it.name for it in runner.defences[CENTRED]]
        for table, rows in tables_of(records, runner.attacks, defences, plan.steps).items():
            tables[table] += [own | row for row in rows]
        lines += [json.dumps(own | record.model_dump()) + "\n" for record in records]
        gallery += _gallery(runner, results)
        provenance.append(_provenance(runner, records) | _tell_reuse(runner, results))
    written = write_results(out, "photos", {"plan": plan.model_dump(), "detectors": provenance}, tables, gallery)
    write_atomically(out / "records.jsonl", "".join(lines).encode())
    return written


def _check_coverage(plan: BenchPlan, records: Sequence[Record]) -> None:
    if plan.test and not any(record.kind == CLEAN for record in records):
        raise PatchcanaryError("no test photo has a clear, large object of a protected class: give some that do")
    for condition in sorted(set(plan.conditions) - {record.placement for record in records}):
        log.warning("No photo and patch fit the condition %s, so it has no row", condition)


def _tell_reuse(runner: Runner, results: Sequence[PhotoResult]) -> dict[str, Any]:
    reused = sum((result.reused for result in results), Counter[str]())
    never = [it.name for it in runner.defences[CENTRED] if it.key is None]
    if reused:
        log.info("Reused from the cache: %d attacked images, %d judgements", reused["cases"], reused["judgements"])
    if reused and never:
        log.info("Ran afresh, since what it loads cannot be known: %s", ", ".join(never))
    return {"reused": {"cases": reused["cases"], "judgements": reused["judgements"]}, "never_reused": never}


def _gallery(runner: Runner, results: Sequence[PhotoResult]) -> Iterator[Picture]:
    """An even sample of the first defence's catches, misses and false alarms, each of another photo."""
    defence = next((it.name for it in runner.defences[CENTRED] if it.name != "none"), "none")
    kinds: dict[str, list[tuple[int, int, Record]]] = {kind: [] for kind in PICTURES}
    for result in results:
        own = defaultdict(list)
        for number, record in enumerate(result.records):
            for judgement in record.judgements.get(defence, [])[:1]:
                if record.outcome == "hidden":
                    own[CAUGHT if judgement.caught else MISSED].append((result.index, number, record))
                elif record.outcome is None and judgement.alarm:
                    own[FALSE_ALARM].append((result.index, number, record))
        for kind, examples in own.items():
            kinds[kind].append(examples[result.index % len(examples)])
    for kind, examples in kinds.items():
        for index, number, record in spread(examples, PICTURES[kind]):
            case = list(runner.cases(index, runner.cache_of(index)))[number]
            name = record.photo.replace("\\", "/").rpartition("/")[2]
            yield Picture.of(
                runner.detector.resize(case.image.pixels),
                geometry.stack(it.box for it in case.subject.victims if case.is_attack),
                geometry.stack(record.judgements[defence][0].findings),
                f"{kind} {defence}",
                f"{name} on {runner.detector.name}: {record.kind}, {record.rendering}, {record.placement}",
            )


def _provenance(runner: Runner, records: Sequence[Record]) -> dict[str, Any]:
    material = runner.material
    return {
        **{key: getattr(runner.detector, key) for key in ("name", "size", "confidence", "runtime", "half")},
        "photos": len(material.test),
        "victims": len({record.photo for record in records if record.kind == CLEAN and record.victim}),
        "labels": f"the data set's, for {material.labelled} photos" if material.labelled else "model-labelled",
        "guard_calibrated_on": runner.guard.calibration.photos,
        "hashes": {
            "detector": runner.key,
            "photos": digest([photo.pixels for photo in material.photos]),
            "patches": {name: digest(patch) for name, patch in runner.patches.items()},
            "defences": {it.name: it.key for it in runner.defences[CENTRED]},
        },
    }
