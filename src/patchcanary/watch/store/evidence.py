"""Each incident's raw frame, annotated frame and short clip, within a limit on disk."""

import io
import logging
import re
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from PIL import Image

from patchcanary.core.errors import first_line
from patchcanary.core.files import write_atomically
from patchcanary.media.h264 import H264Writer
from patchcanary.ops.pixels import Pixels, encode_jpeg, shrink
from patchcanary.watch.quota import Quota
from patchcanary.watch.store.log import INCIDENT_ID

SECONDS_BEFORE = SECONDS_AFTER = 3.0
_CLIP_SIDE, _CLIP_GAP = 640, 0.15
_ENDINGS = {"evidence": ".jpg", "raw": "-raw.jpg", "clip": ".mp4"}
_NAME = re.compile(f"incident-{INCIDENT_ID}({'|'.join(map(re.escape, _ENDINGS.values()))})")

TimedJpeg = tuple[bytes, float]

log = logging.getLogger(__name__)


def evidence_files(out: Path, incident: str) -> dict[str, Path]:
    """Where an incident's `evidence` (the annotated frame), `raw` frame and `clip` are, if they exist."""
    return {kind: out / "evidence" / f"incident-{incident}{ending}" for kind, ending in _ENDINGS.items()}


class EvidenceFolder:
    """Holds at most `megabytes`: the oldest files make room. A failure to save is logged, and raises nothing."""

    def __init__(self, out: Path, megabytes: float) -> None:
        self._out, self._limit = out.absolute(), megabytes * 1e6
        # A kill leaves the draft of a file that was being written.
        for draft in (self._out / "evidence").glob(f".{'[0-9a-f]' * 16}.tmp"):
            draft.unlink()
        self._quota = Quota(self._out / "evidence", _NAME, self._limit)
        self._encoder = ThreadPoolExecutor(1)
        self.unfinished_clips: set[str] = set()
        """The incidents whose clip still waits for frames, or for the encoder."""

    def keep_frames(self, incident: str, annotated: Pixels, raw: Pixels) -> str | None:
        """Save two (H, W, 3) RGB pictures. Returns the annotated one's path, or None if it was not saved."""
        path = self._save(incident, "evidence", encode_jpeg(annotated))
        if path:
            self._save(incident, "raw", encode_jpeg(raw))
        return str(path) if path else None

    def keep_clip(self, incident: str, frames: Sequence[TimedJpeg], *, is_whole: bool = True) -> None:
        """Encode these frames on a thread, in place of any earlier clip of the incident."""
        self.unfinished_clips.add(incident)
        self._encoder.submit(self._save_clip, incident, tuple(frames))
        if is_whole:
            self._encoder.submit(self.unfinished_clips.discard, incident)

    def close(self) -> None:
        """Finish the clips."""
        self._encoder.shutdown()

    def _save_clip(self, incident: str, frames: Sequence[TimedJpeg]) -> None:
        try:
            self._save(incident, "clip", _as_mp4(frames))
        except Exception as error:
            log.error("Cannot make the clip of incident %s: %s", incident, first_line(error))

    def _save(self, incident: str, kind: str, content: bytes) -> Path | None:
        files = evidence_files(self._out, incident)
        path, more_telling = files[kind], list(files.values())[: list(files).index(kind)]
        try:
            path.parent.mkdir(exist_ok=True, mode=0o750)
            # A file must not push out the more telling ones of its own incident.
            if len(content) + sum(other.stat().st_size for other in more_telling if other.exists()) > self._limit:
                log.warning("evidence_megabytes is too small to keep %s", path.name)
                return None
            with self._quota.room_for(path, len(content)):
                write_atomically(path, content)
        except OSError as error:
            log.error("Cannot save %s: %s", path.name, error.strerror)
            return None
        return path


@dataclass
class _OpenClip:
    incident: str
    frames: list[TimedJpeg]
    until: float


class ClipRecorder:
    """Remembers one camera's last seconds as small JPEG pictures, and turns them into the clips of its incidents."""

    def __init__(self, folder: EvidenceFolder) -> None:
        self._folder = folder
        self._recent: deque[TimedJpeg] = deque()
        self._open: list[_OpenClip] = []

    def add(self, pixels: Pixels, clock: float) -> None:
        """Take in an (H, W, 3) RGB frame, at a time in seconds that never runs back."""
        if self._recent and clock - self._recent[-1][1] < _CLIP_GAP:
            return
        frame = encode_jpeg(shrink(pixels, min(_CLIP_SIDE, max(pixels.shape[:2]))), quality=85), clock
        self._recent.append(frame)
        while clock - self._recent[0][1] > SECONDS_BEFORE:
            self._recent.popleft()
        for clip in list(self._open):
            clip.frames.append(frame)
            if clock >= clip.until:
                self._save(clip)

    def start(self, incident: str) -> None:
        """Save what led up to an incident at once, so that a kill leaves a clip, and add what follows later."""
        self._folder.keep_clip(incident, self._recent, is_whole=False)
        self._open.append(_OpenClip(incident, list(self._recent), self._recent[-1][1] + SECONDS_AFTER))

    def finish(self) -> None:
        """Save the clips that are still waiting for frames, since none is coming."""
        for clip in list(self._open):
            self._save(clip)

    def _save(self, clip: _OpenClip) -> None:
        self._open.remove(clip)
        self._folder.keep_clip(clip.incident, clip.frames)


def _as_mp4(frames: Sequence[TimedJpeg]) -> bytes:
    content = io.BytesIO()
    with av.open(content, "w", "mp4") as file:
        writer = H264Writer(file)
        for jpeg, clock in frames:
            writer.add(np.asarray(Image.open(io.BytesIO(jpeg))), clock)
        writer.finish()
    return content.getvalue()
