"""A verdict for every frame of every source."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from patchcanary.core.errors import first_line, shortage
from patchcanary.core.verdict import Verdict
from patchcanary.guard.guard import BATCH, Guard
from patchcanary.media.outputs import OutputFolder
from patchcanary.media.sources import FileFrame, Source, find_sources, read_frames

_BYTES_IN_A_BATCH = 100e6

Line = dict[str, Any]
"""The result of `Verdict.to_dict`."""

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
