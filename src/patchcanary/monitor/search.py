"""What a camera adds to a frame's own suspects, and which of them it can leave for later."""

from collections.abc import Sequence

from patchcanary.guard.suspects import Frame, Suspect
from patchcanary.monitor.motion import Motion
from patchcanary.monitor.settings import MonitorSettings
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Shape

_BESIDE = 1.3
"""A shadow touches its owner's box, grown by this."""
_INSIDE = 0.7


def moving_suspects(frame: Frame, motion: Motion, settings: MonitorSettings) -> list[Suspect]:
    """Motion that no detection explains.

    An upright blob is always a suspect, since a patch can make its wearer a kite. One that is not may be a car, or
    someone's shadow.
    """
    detections, suspect_settings = frame.scene.detections, frame.settings.suspects
    blobs = motion.blobs(frame.seen, frame.scene.shape, suspect_settings.smallest)
    if not blobs:
        return []
    boxes = geometry.stack(it.box for it in blobs)
    width, height = geometry.sizes(boxes).T
    in_object = geometry.ioa(boxes, detections.boxes[detections.scores >= settings.sure_class]) >= _INSIDE
    beside = geometry.ioa(boxes, geometry.around(geometry.centres(frame.seen), geometry.sizes(frame.seen) * _BESIDE))
    is_smaller = geometry.areas(boxes)[:, None] < geometry.areas(frame.seen)
    is_shadow = ((beside > 0) & is_smaller).any(1) & (width > height)
    is_explained = (in_object.any(1) & (height < settings.upright * width)) | is_shadow
    return [Suspect.at(it.box, suspect_settings, it) for it, no in zip(blobs, is_explained, strict=True) if not no]


class Scenery:
    """Still things that were examined and plainly cleared. Each is left alone for a while, unless it moves."""

    def __init__(self, motion: Motion, settings: MonitorSettings) -> None:
        self._motion, self._settings = motion, settings
        self._places: list[tuple[Floats, float]] = []

    def add(self, suspect: Suspect, shape: Shape, until: float) -> None:
        """Leave this suspect alone until that time on the camera's clock, if it is still."""
        if self._is_still(suspect, shape):
            self._places.append((suspect.patch.box, until))

    def without(self, suspects: Sequence[Suspect], shape: Shape, clock: float) -> list[Suspect]:
        """The suspects that are not such things."""
        self._places = [it for it in self._places if it[1] > clock]
        if not self._places or not suspects:
            return list(suspects)
        patches, places = geometry.stack(it.patch.box for it in suspects), geometry.stack(it[0] for it in self._places)
        is_known = (geometry.iou(patches, places) >= self._settings.same_object).any(1)
        return [it for it, known in zip(suspects, is_known, strict=True) if not (known and self._is_still(it, shape))]

    def _is_still(self, suspect: Suspect, shape: Shape) -> bool:
        return self._motion.share_moving(suspect.patch.box, shape) < self._settings.fixed_patch
