"""`scan` on Ray, for archives that are too large for one machine."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.guard.guard import Guard
from patchcanary.media.sources import Source
from patchcanary.scan.files import scan_sources, unchecked
from patchcanary.scan.ray_session import ray_session, worker_resources

_ATTEMPTS = 2
"""A worker also dies when its machine is taken away, so a file is blamed only for the second death."""
_MOST_FILES_AHEAD = 10_000
"""How far the workers may run ahead of a long video, whose lines come first."""

Line = dict[str, Any]


class _Worker:
    def __init__(self, make_guard: Callable[[], Guard], folder: str) -> None:
        # So that relative names mean what they do where the command was given.
        if Path(folder).is_dir():
            os.chdir(folder)
        self._guard = make_guard()

    def scan(self, source: Source) -> Iterator[Line]:
        """Lines are sent one by one, so those before a crash are kept."""
        for verdict in scan_sources(self._guard, [source]):
            yield verdict.to_dict()


@dataclass(eq=False)
class _Job:
    """One file. `stream` gives the lines of its current attempt, which wait in `lines` for their turn."""

    source: Source
    lines: deque[Line]
    frames_done: int = 0
    deaths: int = 0
    is_done: bool = False
    worker: Any = None
    stream: Any = None


class _Pool:
    """Gives each worker one file at a time, so that a worker's death points to one file."""

    def __init__(self, ray: Any, start_worker: Callable[[], Any], size: int) -> None:
        self._ray, self._start_worker = ray, start_worker
        self._idle = [start_worker() for _ in range(size)]
        self._running: list[_Job] = []

    def run(self, sources: Sequence[Source]) -> Iterator[Line]:
        waiting, jobs = deque(sources), deque[_Job]()
        while waiting or jobs:
            while waiting and self._idle and len(jobs) < _MOST_FILES_AHEAD:
                jobs.append(_Job(waiting.popleft(), deque()))
                self._start(jobs[-1], self._idle.pop())
            [ready], _ = self._ray.wait([job.stream for job in self._running])
            self._receive(next(job for job in self._running if job.stream is ready))
            while jobs and (jobs[0].lines or jobs[0].is_done):
                if jobs[0].lines:
                    yield jobs[0].lines.popleft()
                else:
                    jobs.popleft()

    def _start(self, job: _Job, worker: Any) -> None:
        # The worker waits until each line is taken, since one that is still on its way is lost in a crash.
        scan = worker.scan.options(_generator_backpressure_num_objects=1)
        job.worker, job.stream = worker, scan.remote(job.source)
        self._running.append(job)

    def _receive(self, job: _Job) -> None:
        errors = self._ray.exceptions
        try:
            line = self._ray.get(next(job.stream))
        except StopIteration:
            self._finish(job, job.worker)
        except (errors.RayActorError, errors.OutOfMemoryError, errors.RayTaskError) as error:
            if getattr(error, "actor_init_failed", False):
                cause = str(error).strip().splitlines()[-1]
                raise PatchcanaryError(f"a worker cannot load the guard: {cause}") from error
            self._replace_worker(job, first_line(error))
        else:
            if line["frame"] >= job.frames_done:  # A second attempt repeats the first one's lines.
                job.lines.append(line)
                job.frames_done = line["frame"] + 1

    def _replace_worker(self, job: _Job, cause: str) -> None:
        self._ray.kill(job.worker)
        job.deaths += 1
        if job.deaths < _ATTEMPTS:
            self._running.remove(job)
            self._start(job, self._start_worker())
            return
        error = f"the worker died twice on this file, so it is not checked from here on ({cause})"
        job.lines.append(unchecked(job.source, error, job.frames_done).to_dict())
        self._finish(job, self._start_worker())

    def _finish(self, job: _Job, free_worker: Any) -> None:
        job.is_done = True
        self._running.remove(job)
        self._idle.append(free_worker)


def scan_on_ray(
    make_guard: Callable[[], Guard], sources: Sequence[Source], address: str = "local", *, device: str = "cpu"
) -> Iterator[Line]:
    """The lines of `scan`, in its order. Every worker must see the files, and the models, under the same paths.

    `device` is where the guard runs. A file that kills its worker twice is unchecked, and the rest goes on.
    """
    with ray_session(address) as ray:
        resources, most_workers = worker_resources(ray, device)
        worker_class = ray.remote(**resources)(_Worker)
        folder = str(Path.cwd())
        pool = _Pool(ray, lambda: worker_class.remote(make_guard, folder), min(most_workers, len(sources)))
        yield from pool.run(sources)
