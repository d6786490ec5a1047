"""Testing the photos one by one: here, in several processes, or on Ray."""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

import torch

from patchcanary.bench.photos.runner import PhotoResult, Runner
from patchcanary.bench.plan import BenchPlan, Load
from patchcanary.bench.preparing import Preparation
from patchcanary.core.progress import no_progress
from patchcanary.scan.cluster import ray_session, worker_resources


@dataclass(frozen=True)
class Job:
    """What a worker needs to set up its own `Runner`. It must see the photos and `out` under the same paths."""

    plan: BenchPlan
    detector: str | None
    load: Load
    out: Path
    detector_hash: str
    training_hash: str
    run_id: str
    folder: Path = field(default_factory=Path.cwd)


def results_of(runner: Runner, job: Job, *, ray: str | None, workers: int | None) -> Iterator[PhotoResult]:
    """Each photo's, in the order in which they finish."""
    indices = range(len(runner.material.photos))
    if ray:
        with ray_session(ray) as cluster:
            resources, most = worker_resources(cluster, runner.detector.device)
            actor = cluster.remote(**resources)(_Worker)
            pool = cluster.util.ActorPool([actor.remote(job) for _ in range(min(workers or most, most, len(indices)))])
            try:
                yield from pool.map_unordered(lambda worker, index: worker.test.remote(index), indices)
            except cluster.exceptions.RayTaskError as error:
                raise error.cause from error
    elif workers and workers > 1:
        threads, spawn = max(torch.get_num_threads() // workers, 1), multiprocessing.get_context("spawn")
        processes = ProcessPoolExecutor(workers, spawn, _start_process, (job, threads))
        try:
            pending = [processes.submit(_test_in_process, index) for index in indices]
            yield from (future.result() for future in as_completed(pending))
        finally:
            processes.shutdown(cancel_futures=True)
    else:
        yield from map(runner.test_photo, indices)


class _Worker:
    def __init__(self, job: Job) -> None:
        os.chdir(job.folder)
        detector = job.load(job.detector)
        self.runner = Runner(
            Preparation(job.plan, detector, job.out, no_progress, job.detector_hash, job.training_hash, job.run_id)
        )

    def test(self, index: int) -> PhotoResult:
        return self.runner.test_photo(index)


_worker: _Worker


def _start_process(job: Job, threads: int) -> None:
    global _worker
    torch.set_num_threads(threads)
    _worker = _Worker(job)


def _test_in_process(index: int) -> PhotoResult:
    return _worker.test(index)
