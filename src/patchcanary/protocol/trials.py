"""The grey-card protocol: a patch counts only where it hides a victim whom a grey card in its place does not."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from patchcanary.core.detections import Detections, Scene
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.progress import Progress, no_progress
from patchcanary.core.verdict import Verdict
from patchcanary.detectors.base import Detector
from patchcanary.media.sources import Photo
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Box, Floats
from patchcanary.ops.pixels import Pixels
from patchcanary.repair.regions import Mask

VICTIM_CONFIDENCE = 0.5
VICTIM_HEIGHT = 0.18
"""The least height of a victim, as a share of the image's longer side."""

HIDDEN_IOU, RESTORED_IOU = 0.3, 0.5

Outcome = Literal["hidden", "seen", "occluded"]
"""`hidden` is a successful attack, and `occluded` means that a grey card hides the victim too."""
Dress = Callable[[Pixels], tuple[Pixels, Mask]]
"""From an (h, w, 3 or 4) patch to the photo with it on, and its (H, W) mask. Each call must make the same draws."""


@dataclass(frozen=True)
class Victim:
    """An object in a clean scene. `box` is (4,), in the scene's pixels."""

    scene: Scene
    box: Floats
    class_id: int

    def confidence_in(self, detections: Detections, overlap: float) -> float:
        """The best score of a box of the victim's class with at least this IoU, or 0."""
        found = detections.only([self.class_id])
        matching = geometry.iou(found.boxes, self.box[None])[:, 0] >= overlap
        return float(found.scores[matching].max(initial=0))


def look_at(photos: Sequence[Photo], detector: Detector, progress: Progress = no_progress) -> list[Scene]:
    """The detector's pass over each photo."""
    scenes = []
    for photo in photos:
        scenes.append(detector.look(photo.pixels))
        progress("Detecting in the photos", len(scenes) / len(photos))
    return scenes


def victims_in(scene: Scene, class_ids: Sequence[int], min_height: float = VICTIM_HEIGHT) -> list[Victim]:
    """The objects of these classes that are surely detected and not small, largest first."""
    found = scene.detections.only(class_ids)
    tall = geometry.sizes(found.boxes)[:, 1] >= min_height * max(scene.shape)
    found = found.where(tall & (found.scores >= VICTIM_CONFIDENCE))
    order = np.argsort(-geometry.areas(found.boxes), kind="stable")
    return [Victim(scene, found.boxes[index], int(found.class_ids[index])) for index in order]


def victims_of(scenes: Sequence[Scene], class_ids: Sequence[int], *, per_scene: int = 1) -> list[Victim]:
    """The largest victims of each scene."""
    return [victim for scene in scenes for victim in victims_in(scene, class_ids)[:per_scene]]


@dataclass(frozen=True)
class Trial:
    """A photo with one patch on. It is drawn and detected only when something is asked of it."""

    detector: Detector
    dress: Dress
    patch: Pixels
    control: "Trial | None" = None
    """The same photo with a grey card. The card's own trial has none."""

    @cached_property
    def _drawn(self) -> tuple[Pixels, Mask]:
        return self.dress(self.patch)

    @property
    def pixels(self) -> Pixels:
        """The (H, W, 3) photo with the patch on."""
        return self._drawn[0]

    @property
    def mask(self) -> Mask:
        """The patch's (H, W) mask in `pixels`."""
        return self._drawn[1]

    @cached_property
    def scene(self) -> Scene:
        """The detector's pass over `pixels`."""
        return self.detector.look(self.pixels)

    def hides(self, victim: Victim) -> bool:
        """Whether the detector misses the victim, for whatever reason."""
        return is_hidden(victim, self.scene.detections)

    def outcome(self, victim: Victim) -> Outcome:
        """What the patch did to this victim, compared with the grey card."""
        if (self.control or self).hides(victim):
            return "occluded"
        return "hidden" if self.hides(victim) else "seen"


@dataclass(frozen=True)
class Trials:
    """One photo and one way to dress it. Patches of the same outline share their grey card."""

    detector: Detector
    dress: Dress
    _cards: dict[object, Trial] = field(default_factory=dict)

    def of(self, patch: Pixels) -> Trial:
        """The trial of an (h, w, 3 or 4) patch."""
        return Trial(self.detector, self.dress, patch, self.card_for(patch))

    def card_for(self, patch: Pixels) -> Trial:
        """The trial of the grey card that is this patch's control."""
        outline = patch.shape[1] / patch.shape[0], patch[..., 3:].tobytes()
        return self._cards.setdefault(outline, Trial(self.detector, self.dress, grey_card(patch)))


def grey_card(patch: Pixels) -> Pixels:
    """A card of the patch's size and outline."""
    card = patch.copy()
    card[..., :3] = 128
    return card


def noise_card(patch: Pixels) -> Pixels:
    """Random pixels in the patch's size and outline."""
    card = patch.copy()
    card[..., :3] = np.random.default_rng(0).integers(256, size=card[..., :3].shape)
    return card


def is_hidden(victim: Victim, detections: Detections) -> bool:
    """Whether no box of the victim's class lies on them. The boxes are in the scene's pixels."""
    return victim.confidence_in(detections, HIDDEN_IOU) == 0


def is_disguised(victim: Victim, detections: Detections, wrong_class: int) -> bool:
    """Whether a box of the wrong class lies on the victim."""
    return not is_hidden(Victim(victim.scene, victim.box, wrong_class), detections)


def is_on(victim: Victim, box: Box | Floats) -> bool:
    """Whether the centre of a finding's box, in the scene's pixels, lies on the victim."""
    centre = geometry.centres(np.asarray(box))
    return bool((centre >= victim.box[:2]).all() and (centre <= victim.box[2:]).all())


def completed(verdict: object, scene: Scene, defence: object) -> Verdict:
    """The verdict of a defence that someone else wrote, checked and filled in.

    The defence may leave out the findings' boxes, and the detections, which then are the detector's own. A finding
    with no alarm catches nobody, and is dropped.
    """
    judge = f"{type(defence).__name__}.judge"
    if isinstance(verdict, Verdict) and verdict.status == "unchecked":
        raise PatchcanaryError(f"{judge} could not check a frame: {verdict.error}")
    if not isinstance(verdict, Verdict) or verdict.score is None or math.isnan(verdict.score):
        raise PatchcanaryError(f"{judge} must give a Verdict with a score")
    if verdict.status not in ("attacked", "clean"):
        raise PatchcanaryError(f"{judge} must give the status 'attacked' or 'clean', not {verdict.status!r}")
    is_left_out = not len(verdict.detections) and not verdict.detections.class_names
    detections = scene.in_source(scene.detections) if is_left_out else verdict.detections
    findings = tuple(finding for finding in verdict.findings if verdict.attacked and finding.box is not None)
    return replace(verdict, detections=detections, findings=findings)
