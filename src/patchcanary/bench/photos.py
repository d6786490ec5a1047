"""Running a plan: detectors x attacks x defences, photo by photo."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from patchcanary.bench.cases import CLEAN
from patchcanary.bench.exports import TABLES, as_csv, as_latex, as_markdown
from patchcanary.bench.lab import Lab
from patchcanary.bench.plan import BenchPlan
from patchcanary.bench.preparing import Preparation, require_disjoint
from patchcanary.bench.records import Record
from patchcanary.bench.report import Exhibit, exhibit, failures, render_report
from patchcanary.bench.spreading import Job, Load, cache_of, test_photos
from patchcanary.bench.tables import tables_of
from patchcanary.bench.tracks import track_rows
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.core.progress import Progress, no_progress
from patchcanary.training.workspace import digest

RESULTS_FORMAT = 1


def run_bench(
    plan: BenchPlan,
    load: Load,
    out: Path,
    progress: Progress = no_progress,
    *,
    ray: str | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Write every output into `out`. A cell that an earlier run there has worked out is not worked out again."""
    if not plan.test and not plan.tracks:
        raise PatchcanaryError("there is nothing to test on: give photos with --test")
    if plan.test and not (plan.patches or plan.paired or plan.attacks or plan.train):
        raise PatchcanaryError("there is no attack to measure: give --patch, or --train to make one")
    if (out / _csv_name("speed")).exists():
        raise PatchcanaryError(f"{out} holds timings, which the benchmark would replace: give --out another folder")
    require_disjoint(plan.train, plan.test)
    tables: dict[str, list[Any]] = defaultdict(list)
    tables["tracks"] = track_rows(Path(plan.tracks), plan, progress) if plan.tracks else []
    lines, gallery, materials = [], list[Exhibit](), []
    for name in plan.detector_names if plan.test else ():
        prepare = Preparation.of(plan, load(name), out, progress)
        lab = Lab(prepare)
        numbered, done = [], itertools.count(1)
        job = Job(plan, name, load, out, prepare.inputs)
        for index, records in test_photos(lab, job, ray=ray, workers=workers):
            numbered += [(index, record) for record in records]
            progress(f"Testing {lab.detector.name}", next(done) / len(lab.test.photos))
        numbered.sort(key=lambda it: it[0])
        records = [record for _, record in numbered]
        if not any(record.kind == CLEAN for record in records):
            raise PatchcanaryError("no test photo has a clear, large object of a protected class: give some that do")
        label = lab.detector.name if [Path(it).name for it in plan.detectors].count(lab.detector.name) < 2 else name
        for table, rows in tables_of(records, lab.attacks, [it.name for it in lab.contenders], plan.steps).items():
            tables[table] += [{"detector": label} | row for row in rows]
        lines += [json.dumps({"detector": label} | it.model_dump()) + "\n" for it in records]
        gallery += _gallery(lab, numbered, out)
        materials.append(_materials(lab, records))
    results = write_results(out, {"plan": plan.model_dump(), "detectors": materials}, tables, gallery)
    write_atomically(out / "records.jsonl", "".join(lines).encode())
    return results


def write_results(
    out: Path, settings: dict[str, Any], tables: dict[str, list[Any]], gallery: Sequence[Exhibit] = ()
) -> dict[str, Any]:
    versions = {package: version(package) for package in ("patchcanary", "torch", "numpy", "faster-coco-eval")}
    results = {"format": RESULTS_FORMAT, "settings": settings | {"versions": versions}}
    results |= {name: tables.get(name, []) for name in TABLES}
    texts = {"results.json": json.dumps(results, indent=1), "report.html": render_report(results, gallery)}
    texts |= {"results.md": as_markdown(results), "results.tex": as_latex(results)}
    texts |= {_csv_name(name): as_csv(rows) for name, rows in tables.items() if rows}
    for name in (name for name in TABLES if not results[name]):
        (out / _csv_name(name)).unlink(missing_ok=True)  # An earlier run's.
    for name, text in texts.items():
        write_atomically(out / name, text.encode(errors="replace"))
    return results


def _csv_name(table: str) -> str:
    return "results.csv" if table == "rows" else f"results-{table}.csv"


def _gallery(lab: Lab, records: Sequence[tuple[int, Record]], out: Path) -> Iterator[Exhibit]:
    defence = next((it.name for it in lab.contenders if it.name != "none"), "none")
    for index, record in failures(records, defence):
        for case in lab.cases(index, cache_of(lab, index, out)[1]):
            if (case.kind, case.rendering, case.placement) == (record.kind, record.rendering, record.placement):
                yield exhibit(case, record, defence)


def _materials(lab: Lab, records: Sequence[Record]) -> dict[str, Any]:
    detector = lab.detector
    return {
        **{key: getattr(detector, key) for key in ("name", "size", "confidence", "runtime", "half")},
        "photos": len(lab.test.photos),
        "victims": len({record.photo for record in records if record.kind == CLEAN}),
        "labels": f"the data set's, for {lab.test.labelled} photos" if lab.test.labelled else "model-labelled",
        "guard_calibrated_on": lab.guard.calibration.photos,
        "hashes": {
            "detector": lab.key,
            "photos": digest([photo.pixels for photo in lab.test.photos]),
            "patches": {name: digest(patch) for name, patch in lab.patches.items()},
            "defences": {it.name: it.key for it in lab.contenders},
        },
    }
