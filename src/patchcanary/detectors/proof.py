"""Proving that an ONNX file sees. Fed the wrong range of pixels, it would find nothing, and that reads as clean."""

import copy
import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import cv2
import numpy as np

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import ASSETS
from patchcanary.detectors.conventions import BYTES, UNIT, Convention
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import GREY, Pixels, paste

if TYPE_CHECKING:
    from patchcanary.detectors.onnx_file import OnnxDetector

_PORTRAIT = ASSETS / "person.jpg"
"""The US Navy's photo of Grace Hopper, which is in the public domain."""
_SIDE = 256
_PLACES = geometry.stack([(4, 32, 168, 224), (172, 80, 254, 176)])
"""She is shown large and small."""
_LEAST_SCORE, _LEAST_IOU = 0.25, 0.5
_LEAST_REACTION = 30
"""Pixels by which a picture moves some box. YOLO's move by over 150, or by about 10 if it is 255 times too faint."""

log = logging.getLogger(__name__)


def working_convention(detector: "OnnxDetector") -> Convention:
    """The convention of the detector's family, or the same with the other scale of pixels if only that works.

    A detector with a `person` class must see one. Any other must react to a picture, or it keeps its family's.
    """
    usual = detector.convention
    other = replace(usual, pixels=UNIT if usual.pixels == BYTES else BYTES)
    knows_people = "person" in map(str.casefold, detector.class_names)
    works, trial = _sees_person if knows_people else _reacts, copy.copy(detector)
    for convention in [usual] if detector.dtype == np.uint8 else [usual, other]:
        trial.convention = convention
        if works(trial):
            if convention != usual:
                log.info("%s works only with --convention %s, so that is used", detector.name, convention)
            return convention
    if knows_people:
        raise PatchcanaryError(
            f"{detector.name} does not see the person in a test photo, so it would call every frame clean: check "
            f"--names and --head, or state its input and skip this test with --convention, such as {usual}"
        )
    return usual


def _picture() -> Pixels:
    portrait = cv2.cvtColor(cv2.imdecode(np.fromfile(_PORTRAIT, np.uint8), cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)
    picture = np.full((_SIDE, _SIDE, 3), GREY, np.uint8)
    for place in _PLACES:
        picture = paste(picture, portrait, place)
    return picture


def _sees_person(detector: "OnnxDetector") -> bool:
    [found] = detector.on_windows([_picture()])
    is_person = found.scores[:, detector.class_ids(["person"])].max(-1) > _LEAST_SCORE
    return bool((geometry.iou(found.boxes[is_person], _PLACES) > _LEAST_IOU).any())


def _reacts(detector: "OnnxDetector") -> bool:
    picture = _picture()
    [shown], [blank] = detector.on_windows([picture]), detector.on_windows([np.full_like(picture, GREY)])
    return bool(np.abs(shown.boxes - blank.boxes).max() > _LEAST_REACTION)
