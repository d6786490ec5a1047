"""A verdict for every frame of many files, on this machine or on a Ray cluster."""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import UUID, uuid4

from patchcanary.core.errors import PatchcanaryError, first_line, import_extra, shortage
from patchcanary.core.verdict import Verdict
from patchcanary.guard.guard import BATCH, Guard
from patchcanary.media.outputs import OutputFolder
from patchcanary.media.sources import FileFrame, Source, find_sources, read_frames

_BYTES_IN_A_BATCH = 100e6

Line = dict[str, Any]
"""The result of `Verdict.to_dict`."""
_MOST_FILES_AHEAD = 1000
"""How far the workers may run ahead of a long video, whose lines come first."""

_guard_of_scan: dict[UUID, Guard] = {}
"""In a worker, the guard that was loaded for the current scan."""

log = logging.getLogger(__name__)


class PictureSaver:
    """Writes each verdict's annotated and repaired picture. A failure is logged and counted, and costs no verdict."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.failures, self.last_cause = OutputFolder(folder), 0, ""

    def save(self, frame: FileFrame, verdict: Verdict) -> None:
        """Write the pictures of a frame that was checked."""
        try:
            pictures = {f".{verdict.status}.jpg": verdict.plot()}
            if verdict.repaired is not None:
                pictures[".repaired.png"] = verdict.repaired
            self._folder.save(frame, pictures)
        except Exception as error:  # Drawing and repairing can fail too, as when memory runs out.
            cause = shortage(error) or getattr(error, "strerror", None) or first_line(error)
            if cause != self.last_cause:
                log.error("Cannot save the pictures of %s: %s", frame.source.path, cause)
            self.failures += 1
            self.last_cause = cause


def scan(guard: Guard, sources: str | Path | Iterable[str | Path], *, save: Path | None = None) -> Iterator[Verdict]:
    """One verdict per image or video frame, from files, folders and globs. What cannot be read is unchecked.

    `save` is a folder for annotated and repaired pictures. A picture that cannot be saved is logged as an error.
    """
    found = find_sources([sources] if isinstance(sources, str | Path) else sources)
    return scan_sources(guard, found, None if save is None else PictureSaver(Path(save)))


def scan_sources(guard: Guard, sources: Iterable[Source], saver: PictureSaver | None = None) -> Iterator[Verdict]:
    """`scan` for the sources that `find_sources` gave."""
    for batch in _batches(frame for source in sources for frame in read_frames(source)):
        readable = [(frame.pixels, frame.index) for frame in batch if frame.pixels is not None]
        checked = iter(guard.check_all([pixels for pixels, _ in readable], [index for _, index in readable]))
        for frame in batch:
            verdict = unchecked(frame.source, frame.error) if frame.pixels is None else next(checked)
            verdict = replace(verdict, source=str(frame.source.path), frame=frame.index, time=frame.time)
            if saver and verdict.status != "unchecked":
                saver.save(frame, verdict)
            yield verdict


def unchecked(source: Source, error: str | None, frame: int = 0) -> Verdict:
    """The verdict on a file, or on one frame of it, that could not be checked."""
    return Verdict("unchecked", error=error, source=str(source.path), frame=frame)


def _batches(frames: Iterable[FileFrame]) -> Iterator[list[FileFrame]]:
    batch: list[FileFrame] = []
    for frame in frames:
        batch.append(frame)
        size = sum(member.pixels.nbytes for member in batch if member.pixels is not None)
        if len(batch) == BATCH or size > _BYTES_IN_A_BATCH:
            yield batch
            batch = []
    if batch:
        yield batch


@contextmanager
def ray_session(address: str) -> Iterator[Any]:
    """The `ray` module, joined to the cluster at `address`, or with "local" to a new one that listens on loopback."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "local":
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    ray = import_extra("ray", "ray")
    local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"} if address == "local" else {}
    try:
        connection = ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **local)
    except (ConnectionError, ValueError) as error:
        raise PatchcanaryError(f"cannot reach Ray: give --ray local or HOST:PORT ({first_line(error)})") from error
    with connection:
        yield ray


def worker_resources(ray: Any, device: str) -> tuple[dict[str, int], int]:
    """What a worker that runs its model on `device` must ask Ray for, and how many such workers the cluster holds."""
    cluster = ray.cluster_resources()
    cpus, gpus = max(int(cluster.get("CPU", 0)), 1), int(cluster.get("GPU", 0))
    if not device.startswith("cuda"):
        return {"num_cpus": 1}, cpus
    if not gpus:
        raise PatchcanaryError("the detector runs on a GPU, but the Ray cluster has none: add --device cpu")
    if device not in ("cuda", "cuda:0"):
        raise PatchcanaryError(f"Ray gives each worker its own GPU: use --device cuda, not {device}")
    return {"num_cpus": 1, "num_gpus": 1}, min(cpus, gpus)


def scan_on_ray(
    make_guard: Callable[[], Guard], sources: Sequence[Source], address: str = "local", *, device: str = "cpu"
) -> Iterator[Line]:
    """The lines of `scan`, in its order. Every worker must see the files, and the models, under the same paths.

    `device` is where the guard runs. A file that kills its worker twice is unchecked, and the scan goes on.
    """
    with ray_session(address) as ray:
        # A worker also dies when its machine is taken away, so a file gets a second try. With `max_calls=0`, a worker
        # that has a GPU is reused.
        task, scan_id = ray.remote(max_retries=1, max_calls=0, **worker_resources(ray, device)[0])(_scan_file), uuid4()
        started = ((source, task.remote(source, make_guard, scan_id, Path.cwd())) for source in sources)
        running = deque(islice(started, _MOST_FILES_AHEAD))
        while running:
            (source, results), next_frame = running.popleft(), 0
            running.extend(islice(started, 1))
            try:
                for line in map(ray.get, results):
                    next_frame = line["frame"] + 1
                    yield line
            except ray.exceptions.RayError as error:
                if isinstance(error, PatchcanaryError):
                    raise PatchcanaryError(f"a worker cannot load the guard: {error.args[0]}") from error
                message = f"the worker died on this file, so it is not checked from here on ({first_line(error)})"
                yield unchecked(source, message, next_frame).to_dict()


def _scan_file(source: Source, make_guard: Callable[[], Guard], scan_id: UUID, folder: Path) -> Iterator[Line]:
    if folder.is_dir():  # Relative names must mean what they do where the command was given.
        os.chdir(folder)
    if scan_id not in _guard_of_scan:
        _guard_of_scan.clear()
        _guard_of_scan[scan_id] = make_guard()
    yield from (verdict.to_dict() for verdict in scan_sources(_guard_of_scan[scan_id], [source]))
