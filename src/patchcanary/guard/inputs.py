"""What callers hand to a guard."""

import os
from typing import Any

import numpy as np
from PIL import Image

from patchcanary.core.errors import BadImageError, PatchcanaryError
from patchcanary.media.images import as_pixels
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels


def read_input(image: Any, bgr: bool) -> tuple[Pixels | None, str | None, str | None]:
    """The pixels, the file's name, and why there are no pixels."""
    source = os.fspath(image) if isinstance(image, str | os.PathLike) else None
    is_decoded_here = source is not None or isinstance(image, Image.Image)
    try:
        pixels = as_pixels(image, bgr=bgr)
    except BadImageError as error:
        if not is_decoded_here:
            raise
        return None, source, str(error)
    # An array is copied, because a camera loop reuses its buffer before anyone draws the verdict.
    return pixels if is_decoded_here else pixels.copy(), source, None


def as_boxes(suspects: Any) -> Floats | None:
    """A caller's list, array or tensor of boxes, as an (N, 4) array."""
    if suspects is None:
        return None
    # `tolist` also brings a tensor back from its GPU.
    boxes = np.array(suspects.tolist() if hasattr(suspects, "tolist") else suspects, np.float32)
    if (boxes.size and boxes.shape[-1:] != (4,)) or not np.isfinite(boxes).all():
        raise PatchcanaryError("suspects must be boxes of four numbers each: x1, y1, x2, y2")
    return boxes.reshape(-1, 4)
