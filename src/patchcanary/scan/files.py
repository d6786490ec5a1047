"""A verdict for every frame of every source."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from patchcanary.core.verdict import Verdict
from patchcanary.guard.guard import Guard
from patchcanary.media.outputs import OutputFolder
from patchcanary.media.sources import Frame, find_sources, read_frames

log = logging.getLogger(__name__)


def scan(guard: Guard, sources: str | Path | Iterable[str | Path], *, save: Path | None = None) -> Iterator[Verdict]:
    """One verdict per image or video frame. What cannot be read is unchecked, and the rest goes on."""
    found = find_sources([sources] if isinstance(sources, str | Path) else sources)
    folder = None if save is None else OutputFolder(Path(save))
    for source in found:
        for frame in read_frames(source):
            if frame.pixels is None:
                verdict = Verdict("unchecked", error=frame.error, frame=frame.index)
            else:
                verdict = guard.check(frame.pixels, frame=frame.index)
            if folder and verdict.status != "unchecked":
                _save(folder, frame, verdict)
            yield replace(verdict, source=str(source.path), time=frame.time)


def _save(folder: OutputFolder, frame: Frame, verdict: Verdict) -> None:
    pictures = {f".{verdict.status}.jpg": verdict.plot()}
    if verdict.repaired is not None:
        pictures[".repaired.png"] = verdict.repaired
    try:
        folder.save(frame, pictures)
    except OSError as error:
        # A full disk must not cost the verdict.
        log.error("Cannot save the picture of %s: %s", frame.source.path, error.strerror)
