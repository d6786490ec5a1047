"""The pictures and video that `watch` keeps within limits on disk: of incidents, of notices, and of whole cameras."""

import io
import itertools
import logging
import queue
import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from re import Pattern

import cv2
import numpy as np
from PIL import Image

from patchcanary.core.errors import first_line
from patchcanary.core.files import write_atomically
from patchcanary.media.video import h264_writer
from patchcanary.ops.pixels import Pixels, encode_jpeg, fitted_shape, shape_of
from patchcanary.watch.store.files import INCIDENT_ID

_SECONDS_EITHER_SIDE, _SMALL_SIDE, _CLIP_GAP_SECONDS = 3.0, 640, 0.15
_NOTICE_NAME = re.compile(r"[0-9a-f]{32}\.jpg")
_ENDINGS = {"evidence": ".jpg", "raw": "-raw.jpg", "clip": ".mp4"}
_NAME = re.compile(f"incident-{INCIDENT_ID}({'|'.join(map(re.escape, _ENDINGS.values()))})")

TimedJpeg = tuple[bytes, float]
_PART_NAME = re.compile(r"[\w-]+-\d{8}T\d{6}-[0-9a-f]{4}-part\d+\.mkv")
_PARTS_FOR_EACH_CAMERA = 10
_CONTAINER_BYTES_A_FRAME = 32
_VIDEO_RETRY_SECONDS = 1.0

TimedPicture = tuple[Pixels, float]

log = logging.getLogger(__name__)


class Quota:
    """Keeps the files of `folder` whose names match `pattern` within `limit` bytes. It touches no other file."""

    def __init__(self, folder: Path, pattern: Pattern[str], limit: float) -> None:
        self.limit, self._lock = limit, threading.Lock()
        ours = [(path, path.stat()) for path in folder.glob("*") if pattern.fullmatch(path.name)]
        ours.sort(key=lambda file: (file[1].st_mtime, file[0].name))
        self._sizes = {path: status.st_size for path, status in ours}

    def add(self, path: Path) -> None:
        """Count a file that was just written or replaced, and delete the oldest files that no longer fit."""
        with self._lock:
            self._sizes.pop(path, None)
            self._sizes[path] = path.stat().st_size
            excess = sum(self._sizes.values()) - self.limit
            while excess > 0 and self._sizes:
                oldest = next(iter(self._sizes))
                excess -= self._sizes.pop(oldest)
                oldest.unlink(missing_ok=True)


def evidence_files(out: Path, incident: str) -> dict[str, Path]:
    """The paths for an incident's `evidence` (the annotated frame), `raw` frame and `clip`. They may not exist."""
    return {kind: out / "evidence" / f"incident-{incident}{ending}" for kind, ending in _ENDINGS.items()}


def notice_picture(out: Path, event_id: str) -> Path | None:
    """The picture of the notice with this event id, or None if it is not kept."""
    path = out / "notices" / f"{event_id}.jpg"
    return path if _NOTICE_NAME.fullmatch(f"{event_id}.jpg") and path.is_file() else None


class EvidenceFolder:
    """Keeps at most `megabytes` of evidence, by deleting the oldest. A failure to save is logged, and not raised."""

    def __init__(self, out: Path, megabytes: float) -> None:
        self._out = out.absolute()
        # A kill leaves behind the draft of a file that was being written.
        for draft in self._out.glob(f"*/.{'[0-9a-f]' * 16}.tmp"):
            draft.unlink()
        self._quota = Quota(self._out / "evidence", _NAME, megabytes * 1e6)
        # Notices are common, so they have a quota of their own and cannot push out the evidence of an attack.
        self._notice_quota = Quota(self._out / "notices", _NOTICE_NAME, self._quota.limit / 10)
        self._encoder = ThreadPoolExecutor(1)
        self.unfinished_clips: set[str] = set()
        """The incidents whose clip still waits for frames, or for the encoder."""

    def keep_frames(self, incident: str, annotated: Pixels, raw: Pixels) -> str | None:
        """Save two (H, W, 3) RGB pictures. Returns the annotated one's path, or None if it was not saved."""
        files = evidence_files(self._out, incident)
        if path := _save(files["evidence"], encode_jpeg(annotated), self._quota):
            _save(files["raw"], encode_jpeg(raw), self._quota, beside=[files["evidence"]])
        return path

    def keep_notice(self, event_id: str, annotated: Pixels) -> str | None:
        """Save a small copy of an (H, W, 3) RGB picture. Returns its path, or None if it was not saved."""
        return _save(self._out / "notices" / f"{event_id}.jpg", _small_jpeg(annotated), self._notice_quota)

    def keep_clip(self, incident: str, frames: Sequence[TimedJpeg], *, is_whole: bool = True) -> None:
        """Encode these frames on a thread, in place of any earlier clip of the incident."""
        self.unfinished_clips.add(incident)
        self._encoder.submit(self._save_clip, incident, tuple(frames), is_whole)

    def close(self) -> None:
        """Wait for the clips that are being encoded."""
        self._encoder.shutdown()

    def _save_clip(self, incident: str, frames: Sequence[TimedJpeg], is_whole: bool) -> None:
        files, content = evidence_files(self._out, incident), io.BytesIO()
        try:
            with h264_writer(content, "mp4") as write:
                for jpeg, clock in frames:
                    write(np.asarray(Image.open(io.BytesIO(jpeg))), clock)
            _save(files["clip"], content.getvalue(), self._quota, beside=[files["evidence"], files["raw"]])
        except Exception as error:
            log.error("Cannot make the clip of incident %s: %s", incident, first_line(error))
        if is_whole:
            self.unfinished_clips.discard(incident)


class ClipRecorder:
    """Remembers one camera's last seconds as small JPEG pictures, and turns them into the clips of its incidents."""

    def __init__(self, folder: EvidenceFolder) -> None:
        self._folder = folder
        self._recent: deque[TimedJpeg] = deque()
        self._open: dict[str, tuple[list[TimedJpeg], float]] = {}
        """For each incident whose clip is unfinished: its frames so far, and the time at which it ends."""

    def add(self, pixels: Pixels, clock: float, started: Sequence[str] = ()) -> None:
        """Take in an (H, W, 3) RGB frame, its time in seconds, and the ids of the incidents that start in it."""
        if self._recent and clock - self._recent[-1][1] < _CLIP_GAP_SECONDS and not started:
            return
        self._recent.append((_small_jpeg(pixels), clock))
        while clock - self._recent[0][1] > _SECONDS_EITHER_SIDE:
            self._recent.popleft()
        for incident, (frames, end) in list(self._open.items()):
            frames.append(self._recent[-1])
            if clock >= end:
                self._folder.keep_clip(incident, self._open.pop(incident)[0])
        for incident in started:
            # The first half is saved at once, so that a kill leaves a clip.
            self._folder.keep_clip(incident, self._recent, is_whole=False)
            self._open[incident] = list(self._recent), clock + _SECONDS_EITHER_SIDE

    def finish(self) -> None:
        """Save the clips that are still waiting for frames, since no more are coming."""
        for incident in list(self._open):
            self._folder.keep_clip(incident, self._open.pop(incident)[0])


def _save(path: Path, content: bytes, quota: Quota, beside: Sequence[Path] = ()) -> str | None:
    """Write a file and return its path, unless that would push out the more important files `beside` it."""
    try:
        if len(content) + sum(other.stat().st_size for other in beside if other.exists()) > quota.limit:
            log.warning("evidence_megabytes is too small to keep %s", path.name)
            return None
        path.parent.mkdir(exist_ok=True, mode=0o750)
        write_atomically(path, content)
        quota.add(path)
    except OSError as error:
        log.error("Cannot save %s: %s", path.name, error.strerror)
        return None
    return str(path)


def _small_jpeg(pixels: Pixels) -> bytes:
    """A small JPEG of a frame. This runs on most frames, so it scales bilinearly, which is faster than averaging."""
    height, width = fitted_shape(*shape_of(pixels), min(_SMALL_SIDE, max(shape_of(pixels))))
    return encode_jpeg(cv2.resize(pixels, (width, height)), quality=85)


class VideoFolder:
    """Holds at most `megabytes` of video for all `cameras`. Videos are written in parts, and the oldest are deleted."""

    def __init__(self, path: Path, megabytes: float, cameras: int) -> None:
        self.path = path
        self.part_bytes = megabytes * 1e6 / (_PARTS_FOR_EACH_CAMERA * cameras)
        # Each camera has an open part, which may exceed its size by one frame.
        self.quota = Quota(path, _PART_NAME, megabytes * 1e6 - 2 * cameras * self.part_bytes)


class Recording:
    """One camera's annotated video, which stays playable after a kill. It is encoded on a thread of its own.

    With `may_drop`, frames are left out while the encoder is behind.
    """

    def __init__(self, folder: VideoFolder, camera: str, *, may_drop: bool) -> None:
        name = re.sub(r"[^\w-]", "_", camera)[:40]
        self._stem = f"{name}-{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(2)}"
        self._folder, self._may_drop = folder, may_drop
        self.problem: str | None = None
        """Why the video is not being written."""
        self._waiting: queue.Queue[TimedPicture | None] = queue.Queue(8)
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def add(self, picture: Pixels, clock: float) -> None:
        """Queue an (H, W, 3) RGB picture, with its time in seconds."""
        with suppress(queue.Full):
            self._waiting.put((picture, clock), block=not self._may_drop)

    def close(self) -> None:
        """Finish the file, waiting a few seconds at most."""
        with suppress(queue.Full):
            self._waiting.put(None, timeout=5)
        self._thread.join(5)

    def _keep_writing(self) -> None:
        """After a failure, such as a full disk, the video goes on in a new part."""
        pictures, retry_at = iter(self._waiting.get, None), 0.0
        for number, first in enumerate((picture for picture in pictures if time.monotonic() >= retry_at), 1):
            path = self._folder.path / f"{self._stem}-part{number:04d}.mkv"
            try:
                path.parent.mkdir(exist_ok=True, mode=0o750)
                self._write_part(path, first, pictures)
            except Exception as error:
                if not self.problem:
                    log.error("Cannot write the video %s (%s); trying again", self._stem, first_line(error))
                self.problem, retry_at = f"cannot write the video {self._stem}", time.monotonic() + _VIDEO_RETRY_SECONDS
            with suppress(OSError):
                if path.stat().st_size:
                    self._folder.quota.add(path)
                else:
                    path.unlink()

    def _write_part(self, path: Path, first: TimedPicture, rest: Iterator[TimedPicture]) -> None:
        """Write pictures to one part of the video, until the part is full or there are no more."""
        with h264_writer(path, "matroska", cluster_time_limit="1000", flush_packets="1") as write:
            size = 0
            for picture, clock in itertools.chain([first], rest):
                size += write(picture, clock) + _CONTAINER_BYTES_A_FRAME
                # The muxer holds back its first second, so only the file shows that writing works again.
                if self.problem and path.exists() and path.stat().st_size:
                    self.problem = None
                if size >= self._folder.part_bytes:
                    break
