"""Testing the photos one by one: here, in several processes, or on Ray."""

import logging
import multiprocessing
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import torch

from patchcanary.bench.photos.conditions import CENTRED
from patchcanary.bench.photos.experiment import CLEAN, Experiment
from patchcanary.bench.photos.judging import PhotoJudge, PhotoResult
from patchcanary.bench.photos.records import Record
from patchcanary.bench.photos.tables import tables_of
from patchcanary.bench.preparing import Hashes, Preparation
from patchcanary.bench.report.tables import Row
from patchcanary.bench.results import Measurement
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.progress import no_progress
from patchcanary.detectors.base import Detector
from patchcanary.gradients.workspace import digest
from patchcanary.scan import ray_session, worker_resources

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Worker:
    """Sets up its own `Experiment`, once in each process. It must see the photos and `out` under the same paths."""

    hashes: Hashes
    folder: Path
    load: Callable[[], Detector] = field(compare=False)
    prepare: Callable[..., Preparation] = field(compare=False)

    def test(self, index: int) -> PhotoResult:
        return PhotoJudge(_experiment_of(self), index).run()


@cache
def _experiment_of(worker: _Worker) -> Experiment:
    os.chdir(worker.folder)
    return Experiment(worker.prepare(worker.load(), hashes=worker.hashes))


def measure_photos(
    prepare: Preparation, load: Callable[[], Detector], ray: str | None, workers: int | None
) -> Measurement:
    """One detector's tables. What an earlier run into the same folder worked out is reused, if nothing has changed."""
    plan, experiment, results = prepare.plan, Experiment(prepare), []
    if plan.test and not plan.has_attack:
        log.info("With no attack, only false alarms are counted. For our own patches, give --patch shipped")
    worker = _Worker(
        prepare.hashes, Path.cwd(), load, partial(Preparation, plan, out=prepare.out, progress=no_progress)
    )
    for result in _results(experiment, worker, ray, workers):
        results.append(result)
        prepare.progress(f"Testing {experiment.detector.name}", len(results) / len(experiment.photos))
    results.sort(key=lambda result: result.index)
    records = [record for result in results for record in result.records]
    if plan.test and not any(record.kind == CLEAN for record in records):
        raise PatchcanaryError("no test photo has a clear, large object of a protected class: give some that do")
    for condition in sorted(set(plan.conditions) - {record.placement for record in records}):
        log.warning("No photo and patch fit the condition %s, so it has no row", condition)
    return Measurement(
        tables_of(records, experiment.attacks, [named.label for named in experiment.defences[CENTRED]], plan.steps),
        [record.model_dump() for record in records],
        [picture for result in results for picture in result.pictures],
        _provenance(experiment, records, sum((result.reused for result in results), Counter[str]())),
    )


def _results(experiment: Experiment, worker: _Worker, ray: str | None, workers: int | None) -> Iterator[PhotoResult]:
    indices = range(len(experiment.photos))
    if ray:
        with ray_session(ray) as cluster:
            resources, most = worker_resources(cluster, experiment.detector.device)
            actor, count = cluster.remote(**resources)(_Worker), min(workers or most, most, len(indices))
            pool = cluster.util.ActorPool([actor.remote(**vars(worker)) for _ in range(count)])
            try:
                yield from pool.map_unordered(lambda remote, index: remote.test.remote(index), indices)
            except cluster.exceptions.RayTaskError as error:
                raise error.cause from error
    elif workers and workers > 1:
        threads, spawn = max(torch.get_num_threads() // workers, 1), multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(workers, spawn, torch.set_num_threads, (threads,)) as processes:
            yield from processes.map(worker.test, indices)
    else:
        yield from (PhotoJudge(experiment, index).run() for index in indices)


def _provenance(experiment: Experiment, records: Sequence[Record], reused: Counter[str]) -> Row:
    """What was measured, for the settings of `results.json`. What was reused is also logged."""
    keys = {named.label: named.key for named in experiment.defences[CENTRED]}
    never_reused = [label for label, key in keys.items() if key is None]
    if reused:
        log.info("Reused from the cache: %d attacked images, %d judgements", reused["cases"], reused["judgements"])
    if reused and never_reused:
        log.info("Ran afresh, since what it loads cannot be known: %s", ", ".join(never_reused))
    return {
        **{key: getattr(experiment.detector, key) for key in ("name", "size", "confidence", "runtime", "half")},
        "photos": len(experiment.test),
        "victims": len({record.photo for record in records if record.kind == CLEAN and record.victim}),
        "labels": f"the data set's, for {experiment.labelled} photos" if experiment.labelled else "model-labelled",
        "guard_calibrated_on": experiment.guard.calibration.photos,
        "hashes": {
            "detector": experiment.key,
            "photos": digest([photo.pixels for photo in experiment.photos]),
            "patches": {name: digest(patch) for name, patch in experiment.patches.items()},
            "defences": keys,
        },
        "reused": {"cases": reused["cases"], "judgements": reused["judgements"]},
        "never_reused": never_reused,
    }
