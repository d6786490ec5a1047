"""The messages of Frigate's ZMQ detector: a crop comes in, and 20 rows of detections go out."""

import json
import math
from collections.abc import Sequence
from typing import Annotated, Literal

import cv2
import numpy as np
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from patchcanary.core.detections import Detections
from patchcanary.core.errors import PatchcanaryError
from patchcanary.ops.pixels import Pixels, Shape

SIZE, THRESHOLD, LOWEST_SCORE, TIMEOUT_SECONDS = 320, 0.7, 0.4, 0.2
"""Frigate's defaults: a crop's side, the score at which an object counts, the lowest that it reads, and its timeout."""
SMALLEST_SIDE, LARGEST_SIDE = 64, 1280
ROWS, LARGEST_MESSAGE_BYTES, _LARGEST_HEADER_BYTES = 20, LARGEST_SIDE**2 * 3 * 4, 4096
MODEL_READY = json.dumps({"model_available": True, "model_loaded": True}).encode()
"""The answer to the handshake, whichever model Frigate names. After any other answer it would upload its model."""


class _Header(BaseModel, strict=True):
    model_request: bool = False
    model_data: bool = False
    shape: Annotated[list[PositiveInt], Field(max_length=4)] = []
    dtype: Literal["uint8", "float32"] | None = None


def read_request(parts: Sequence[bytes]) -> Pixels | None:
    """The (H, W, 3) uint8 crop in a request, or None for the handshake. Anything else raises `PatchcanaryError`."""
    try:
        header = _Header.model_validate_json(parts[0][:_LARGEST_HEADER_BYTES] if parts else b"")
    except ValidationError:
        raise PatchcanaryError("the header is not JSON with a shape and a dtype of uint8 or float32") from None
    if header.model_data:
        raise PatchcanaryError("a client's model is never loaded: name the model with --detector")
    if header.model_request:
        return None
    expected_bytes = math.prod(header.shape) * np.dtype(header.dtype).itemsize
    if not header.dtype or len(parts) != 2 or len(parts[1]) != expected_bytes:
        raise PatchcanaryError("the request does not hold the tensor that its header describes")
    # Frigate's four layouts differ only in where the batch and the channels are.
    tensor = np.frombuffer(parts[1], header.dtype).reshape(header.shape).squeeze()
    sides = [length for length in tensor.shape if SMALLEST_SIDE <= length <= LARGEST_SIDE]
    if len(sides) != 2 or tensor.shape not in ((3, *sides), (*sides, 3)):
        raise PatchcanaryError(f"the tensor is not one RGB image with sides of {SMALLEST_SIDE} to {LARGEST_SIDE}")
    lowest, highest = tensor.min(), tensor.max()
    if not 0 <= lowest <= highest <= 255:
        raise PatchcanaryError("the tensor's values are not in 0..1 or 0..255")
    # The header does not tell Frigate's `float`, which is 0..1, from its `float_denorm`, which is 0..255.
    gain = 255 if header.dtype == "float32" and highest <= 1 else 1
    pixels = cv2.convertScaleAbs(tensor.reshape(len(tensor), -1), alpha=gain).reshape(tensor.shape)
    return cv2.merge(list(pixels)) if len(pixels) == 3 else pixels


def encode_answer(detections: Detections, crop_shape: Shape) -> bytes:
    """The first 20 detections as float32 rows of class, score, top, left, bottom and right, in shares of the crop.

    The rows are sorted by score, since Frigate stops reading at the first low one.
    """
    kept = detections.where(np.argsort(-detections.scores[:ROWS], kind="stable"))
    corners = (kept.boxes[:, [1, 0, 3, 2]] / (crop_shape * 2)).clip(0, 1)
    rows = np.zeros((ROWS, 6), np.float32)
    rows[: len(kept)] = np.column_stack([kept.class_ids, kept.scores, corners])
    return rows.tobytes()
