"""Testing the photos one by one, here or on several workers, and keeping each photo's cells."""

import json
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

import torch

from patchcanary.bench.lab import Cells, Lab
from patchcanary.bench.plan import BenchPlan
from patchcanary.bench.preparing import Preparation
from patchcanary.bench.records import Record
from patchcanary.core.files import write_atomically
from patchcanary.core.progress import no_progress
from patchcanary.detectors.base import Detector
from patchcanary.scan.ray_session import ray_session
from patchcanary.training.workspace import digest

Load = Callable[[str | None], Detector]
"""From a detector's name, or None for the default, to the detector."""
Tested = tuple[int, list[Record]]


@dataclass(frozen=True)
class Job:
    """Whatever needs training is trained by now. A worker must see it, and the photos, under the same paths."""

    plan: BenchPlan
    detector: str | None
    load: Load
    out: Path
    inputs: str | None
    folder: Path = field(default_factory=Path.cwd)


def cache_of(lab: Lab, index: int, out: Path) -> tuple[Path, Cells]:
    path = out / "cache" / lab.key / f"{digest((lab.test.photos[index].pixels, index))}.json"
    return path, json.loads(path.read_bytes()) if path.exists() else {}


def test_photos(lab: Lab, job: Job, *, ray: str | None, workers: int | None) -> Iterator[Tested]:
    """In the order in which they finish."""
    indices = range(len(lab.test.photos))
    if ray:
        with ray_session(ray) as cluster:
            count = min(workers or int(cluster.cluster_resources().get("CPU", 1)), len(indices))
            actor = cluster.remote(num_cpus=1)(_Worker)
            actors = cluster.util.ActorPool([actor.remote(job) for _ in range(count)])
            try:
                yield from actors.map_unordered(lambda it, index: it.test.remote(index), indices)
            except cluster.exceptions.RayTaskError as error:
                raise error.cause from error
    elif workers and workers > 1:
        threads, spawn = max(torch.get_num_threads() // workers, 1), multiprocessing.get_context("spawn")
        pool = ProcessPoolExecutor(workers, spawn, _start_worker, (job, threads))
        try:
            yield from (it.result() for it in as_completed([pool.submit(_test_in_worker, index) for index in indices]))
        finally:
            pool.shutdown(cancel_futures=True)
    else:
        yield from (_test(lab, index, job.out) for index in indices)


def _test(lab: Lab, index: int, out: Path) -> Tested:
    path, cells = cache_of(lab, index, out)
    known = len(cells)
    try:
        return index, lab.test_photo(index, cells)
    finally:
        if len(cells) > known:
            write_atomically(path, json.dumps(cells).encode())


class _Worker:
    def __init__(self, job: Job) -> None:
        os.chdir(job.folder)
        self.lab, self.out = (
            Lab(Preparation(job.plan, job.load(job.detector), job.out, no_progress, job.inputs)),
            job.out,
        )

    def test(self, index: int) -> Tested:
        return _test(self.lab, index, self.out)


_worker: _Worker


def _start_worker(job: Job, threads: int) -> None:
    global _worker
    torch.set_num_threads(threads)
    _worker = _Worker(job)


def _test_in_worker(index: int) -> Tested:
    return _worker.test(index)
