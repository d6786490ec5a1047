"""Running the protocol, photo by photo."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from torch import Tensor

from patchcanary.bench import tables
from patchcanary.bench.cases import CLEAN, OTHER, PICTURE, cases_of
from patchcanary.bench.contenders import OUTSIDE, Family, default_defences, outside_family, own_families
from patchcanary.bench.records import Record, confidences, record_case
from patchcanary.bench.report import render_report
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.core.training import Progress, no_progress
from patchcanary.core.workspace import Workspace
from patchcanary.evaluation.protocol import CARD
from patchcanary.fitting.textures import crop_of
from patchcanary.guard.fingerprint import identity
from patchcanary.guard.guard import Guard
from patchcanary.media.images import read_picture
from patchcanary.media.photos import MAX_PHOTOS, Photo, digest_of, load_photos
from patchcanary.media.sources import find_sources

RESULTS_FORMAT = 1
_RECORDS = TypeAdapter(list[Record])
_CONFIDENCE_EVERY = 4


@dataclass(frozen=True)
class BenchPlan:
    test: Sequence[str]
    patches: Sequence[Path]
    """Pictures, or folders of them, which also get a pooled row."""
    defences: Sequence[str] = ()
    canaries: Sequence[tuple[str, Path]] = ()
    woodpeckers: Sequence[Path] = ()
    draws: int = 3
    max_photos: int = MAX_PHOTOS
    seed: int = 0


def run_bench(guard: Guard, plan: BenchPlan, out: Path, progress: Progress = no_progress) -> dict[str, Any]:
    """Write results.json, records.jsonl and report.html into `out`. Called again after a kill, it goes on."""
    patches, attacks = _read_patches(plan.patches)
    families = own_families(guard, plan.defences or default_defences(guard))
    if plan.canaries or plan.woodpeckers:
        canaries = [(label, read_picture(path)) for label, path in plan.canaries]
        families.append(outside_family(guard, canaries, [read_picture(path) for path in plan.woodpeckers]))
    photos = load_photos(plan.test, guard.detector.resize, plan.max_photos)
    pictures = [patch.numpy().tobytes() for patch in patches.values()]
    job = (digest_of(photos), plan, pictures, identity(guard.detector), guard.calibration, guard.examiner.filler.name)
    workspace = Workspace(out / "results.json", job, plan.seed, progress)

    records: list[Record] = []
    for index in range(len(photos)):
        saved = workspace.folder / f"{index}.json"
        if not saved.exists():
            write_atomically(saved, _RECORDS.dump_json(_test_photo(guard, families, patches, photos, index, plan)))
        records += _RECORDS.validate_json(saved.read_bytes())
        progress("Testing", (index + 1) / len(photos))
    if not any(record.kind == CLEAN for record in records):
        workspace.clear()
        raise PatchcanaryError("no test photo has a clear, large object of a protected class: give some that do")

    results = _summarise(guard, plan, records, attacks, [name for family in families for name in family.guards])
    write_atomically(out / "records.jsonl", "".join(f"{it.model_dump_json()}\n" for it in records).encode())
    write_atomically(out / "results.json", json.dumps(results, indent=1).encode())
    write_atomically(out / "report.html", render_report(results).encode(errors="replace"))
    workspace.clear()
    return results


def _test_photo(
    guard: Guard,
    families: Sequence[Family],
    patches: Mapping[str, Tensor],
    photos: Sequence[Photo],
    index: int,
    plan: BenchPlan,
) -> list[Record]:
    name = photos[index].name.encode(errors="replace").decode()
    scene = guard.detector.look(photos[index].pixels)
    picture = crop_of(photos[index - 1].pixels, np.random.default_rng([plan.seed, index]))
    records = []
    cases = cases_of(guard.detector, scene, guard.examiner.protected, patches, picture, plan.seed + index)
    for number, case in enumerate(cases):
        records.append(record_case(case, name, families, plan.draws, [plan.seed, index, number]))
        sampled = case.is_main and (index + number) % _CONFIDENCE_EVERY == 0
        if case.trial and case.is_judged and not case.is_harmless and sampled:
            records[-1].confidences = confidences(case.trial, guard.examiner)
    return records


def _read_patches(paths: Sequence[Path]) -> tuple[dict[str, Tensor], dict[str, list[str]]]:
    """The patches by name, and the patches in each attack's row: pooled folders first."""
    patches: dict[str, Tensor] = {}
    pools: dict[str, list[str]] = {}
    for path in paths:
        names = []
        for source in find_sources([path]):
            if source.error:
                raise PatchcanaryError(f"{source.path}: {source.error}")
            taken = source.path.stem in (*patches, CLEAN, OTHER, CARD, PICTURE)
            names.append((str(source.path) if taken else source.path.stem).encode(errors="replace").decode())
            patches[names[-1]] = read_picture(source.path)
        if len(names) > 1:
            pools[f"{path if f'{path.name}/' in pools else path.name}/"] = names
    return patches, pools | {name: [name] for name in patches}


def _summarise(
    guard: Guard, plan: BenchPlan, records: Sequence[Record], attacks: tables.Attacks, defences: Sequence[str]
) -> dict[str, Any]:
    detector = guard.detector
    return {
        "format": RESULTS_FORMAT,
        "settings": {
            "detector": detector.name,
            "size": detector.size,
            "confidence": detector.confidence,
            "guard_calibrated_on": guard.calibration.photos,
            "filler": guard.examiner.filler.name,
            "photos": len({record.photo for record in records}),
            "victims": len({record.photo for record in records if record.kind == CLEAN}),
            "draws": plan.draws,
            "seed": plan.seed,
            **{package: version(package) for package in ("patchcanary", "torch")},
        },
        "rows": list(tables.attack_rows(records, attacks, defences, detector.name)),
        "harmless": list(tables.harmless_rows(records, defences)),
        "confidence": list(tables.confidence_rows(records, attacks)),
        "outside": list(tables.outside_rows(records, attacks, defences)) if OUTSIDE in defences else [],
    }
