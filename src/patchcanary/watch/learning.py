"""Learning what is normal for a camera, from its own footage with no attack in it."""

from pathlib import Path

from patchcanary.core.errors import PatchcanaryError
from patchcanary.media.photos import load_photos
from patchcanary.monitor.monitor import Monitor
from patchcanary.watch.worker import Worker

_MOST_FRAMES = 200


class CleanFootage:
    """Decodes on a thread of its own, and then gives the monitor one frame at a time."""

    def __init__(self, path: Path, camera: str, monitor: Monitor) -> None:
        self.share_done = 0.0
        self._camera, self._monitor = camera, monitor
        self._taken = self._checked = 0
        worker = Worker()
        self._photos = worker.submit(lambda: load_photos([path], monitor.guard.detector.resize, _MOST_FRAMES))
        worker.close()

    @property
    def is_ready(self) -> bool:
        """Whether it is decoded, so that `learn_next` will not wait."""
        return self._photos.done()

    def learn_next(self) -> None:
        """Raises `PatchcanaryError` if the footage cannot be read, or no frame of it can be checked."""
        try:
            photos = self._photos.result()
        except PatchcanaryError as error:
            raise PatchcanaryError(f"camera {self._camera!r}, key 'clean': {error}") from error
        verdict = self._monitor.learn(photos[self._taken].pixels, camera=self._camera)
        self._taken, self._checked = self._taken + 1, self._checked + (verdict.status != "unchecked")
        self.share_done = self._taken / len(photos)
        if self.share_done == 1 and not self._checked:
            raise PatchcanaryError(f"camera {self._camera!r}, key 'clean' has no frame that could be checked")
