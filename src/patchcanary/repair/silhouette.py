"""The outline of the object in a box, from the picture alone."""

import cv2
import numpy as np

from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels
from patchcanary.ops.windows import Window
from patchcanary.repair.regions import Region

_SIDE, _MARGIN = 80, 1.4
"""GrabCut works on a square of this many pixels, which spans this many times the box."""


def silhouette_in(pixels: Pixels, box: Floats) -> Region:
    """GrabCut's guess at the object in a (4,) box of an (H, W, 3) picture. Its middle always counts as the object."""
    window = Window(
        geometry.around(geometry.centres(box), geometry.sizes(box).clip(min=2) * _MARGIN).round(), _SIDE, _SIDE
    )
    labels = np.full((_SIDE, _SIDE), cv2.GC_BGD, np.uint8)
    labels[Region.filling(box).seen_in(window)] = cv2.GC_PR_BGD
    for shares, label in (((0.85, 1.0), cv2.GC_PR_FGD), ((0.25, 0.6), cv2.GC_FGD)):
        axes = [int(share * _SIDE / _MARGIN / 2) for share in shares]
        cv2.ellipse(labels, (_SIDE // 2,) * 2, axes, 0, 0, 360, label, cv2.FILLED)
    cv2.setRNGSeed(0)  # GrabCut starts from k-means, and a seeded guard must repeat.
    cv2.grabCut(window.cut(pixels), labels, None, None, None, 2, cv2.GC_INIT_WITH_MASK)
    is_object = np.isin(labels, (cv2.GC_FGD, cv2.GC_PR_FGD)).astype(np.uint8)
    return Region(window.box, cv2.medianBlur(is_object, 5) > 0)
