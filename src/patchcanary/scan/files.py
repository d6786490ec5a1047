"""A verdict for every frame of every source."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.verdict import Verdict
from patchcanary.guard.guard import BATCH, Guard
from patchcanary.media.outputs import OutputFolder
from patchcanary.media.sources import Frame, Source, find_sources, read_frames

_BYTES_IN_A_BATCH = 100e6

log = logging.getLogger(__name__)


def scan(guard: Guard, sources: str | Path | Iterable[str | Path], *, save: Path | None = None) -> Iterator[Verdict]:
    """One verdict per image or video frame. What cannot be read is unchecked, and the rest goes on."""
    found = find_sources([sources] if isinstance(sources, str | Path) else sources)
    return scan_sources(guard, found, None if save is None else OutputFolder(Path(save)))


def scan_sources(guard: Guard, sources: Iterable[Source], folder: OutputFolder | None = None) -> Iterator[Verdict]:
    for batch in _batches(frame for source in sources for frame in read_frames(source)):
        readable = [(frame.pixels, frame.index) for frame in batch if frame.pixels is not None]
        verdicts = iter(guard.check_all([pixels for pixels, _ in readable], [index for _, index in readable]))
        for frame in batch:
            unreadable = Verdict("unchecked", error=frame.error, frame=frame.index)
            verdict = unreadable if frame.pixels is None else next(verdicts)
            if folder and verdict.status != "unchecked":
                _save(folder, frame, verdict)
            yield replace(verdict, source=str(frame.source.path), time=frame.time)


def _batches(frames: Iterable[Frame]) -> Iterator[list[Frame]]:
    batch: list[Frame] = []
    for frame in frames:
        batch.append(frame)
        if len(batch) == BATCH or sum(it.pixels.nbytes for it in batch if it.pixels is not None) > _BYTES_IN_A_BATCH:
            yield batch
            batch = []
    yield batch


def _save(folder: OutputFolder, frame: Frame, verdict: Verdict) -> None:
    pictures = {f".{verdict.status}.jpg": verdict.plot()}
    try:
        if verdict.repaired is not None:
            pictures[".repaired.png"] = verdict.repaired
        folder.save(frame, pictures)
    except (OSError, PatchcanaryError) as error:
        # A full disk must not cost the verdict.
        log.error("Cannot save the picture of %s: %s", frame.source.path, getattr(error, "strerror", error))
