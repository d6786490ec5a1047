"""A guarded detector for Frigate's ZMQ plug-in: a crop comes in, and 20 rows of detections go out by a deadline."""

import asyncio
import copy
import json
import logging
import math
import re
import signal
import socket
import time
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import cv2
import numpy as np
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from patchcanary.core.detections import Detections, Scene
from patchcanary.core.errors import PatchcanaryError, first_line, import_extra
from patchcanary.core.verdict import Verdict
from patchcanary.detectors.base import LISTENER, Detector
from patchcanary.guard.examiner import Examiner
from patchcanary.guard.guard import Guard
from patchcanary.guard.suspects import Frame, Sightings
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels, Shape, shape_of

SIZE, THRESHOLD, LOWEST_SCORE, TIMEOUT_SECONDS = 320, 0.7, 0.4, 0.2
"""Frigate's defaults: a crop's side, the score at which an object counts, the lowest that it reads, and its timeout."""
SMALLEST_SIDE, LARGEST_SIDE = 64, 1280
ROWS, LARGEST_MESSAGE_BYTES, _LARGEST_HEADER_BYTES = 20, LARGEST_SIDE**2 * 3 * 4, 4096
MODEL_READY = json.dumps({"model_available": True, "model_loaded": True}).encode()
"""The answer to the handshake, whichever model Frigate names. After any other answer it would upload its model."""
_SCREEN_SIDE, _LEAST_DRESSED_ODDS = 192, 1.0
"""The side of the hardened copy's input, and the log-odds of an attack above which an object is examined."""
_MOST_REQUESTS_AT_ONCE, _MOST_QUEUED_FOR_A_CLIENT = 16, 2
_SECONDS_BETWEEN_LINES = 60
"""The least time between two log lines about the same outcome."""

log = logging.getLogger(__name__)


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


def with_frigates_defaults(detector: Detector) -> Detector:
    """The detector at Frigate's threshold and crop size, except where the user or a fixed input has decided."""
    detector = detector.with_defaults(size=SIZE, confidence=THRESHOLD)
    detector.defaults = {}  # A guard file must not replace them with its own.
    return detector


class _Screener(Examiner):
    """An examiner whose search keeps only the objects that seem to wear an attack."""

    def searched(self, frames: Sequence[Frame], checks: Collection[str]) -> list[Frame]:
        screened = []
        # With no checks named, the segmenter skips the whole frame. It still judges a crop of each suspect.
        for frame in super().searched(frames, checks=()):
            found = cast(Sightings, frame.searched)
            rows = found.dressed > _LEAST_DRESSED_ODDS
            screened.append(replace(frame, searched=Sightings(found.objects.where(rows), found.dressed[rows])))
        return screened


def screening(guard: Guard) -> Guard:
    """A quicker guard, whose only suspects are the objects that its hardened copy, if any, sees wearing an attack.

    At Frigate's threshold many ordinary people are undetected, and examining them all takes several times as long.
    """
    if guard.examiner.copy and guard.examiner.copy.hardening.dressed_class is not None:
        settings = guard.settings.changed(suspects={"search": True, "search_side": _SCREEN_SIDE, "weak_boxes": False})
        guard = copy.copy(guard)
        guard.examiner = _Screener(**vars(replace(guard.examiner, settings=settings)))
    return guard


class CropChecker:
    """Runs the detector on one thread and the guard on another, so that a slow examination holds up no answer.

    `detector` is a second instance of the guard's model, since a runtime cannot be shared between threads.
    With `follows_crops`, both run at the size of each crop.
    """

    def __init__(self, guard: Guard, detector: Detector, deadline: float, follows_crops: bool = False) -> None:
        self.guard, self._deadline, self._follows_crops = guard, deadline, follows_crops
        self._detector = detector.with_settings(confidence=min(LOWEST_SCORE, guard.detector.confidence))
        self._guard_at = lru_cache(4)(guard.at_size)
        self._detecting, self._examining = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    async def check(self, crop: Pixels) -> tuple[Verdict, Detections]:
        """The verdict, and the detections for Frigate. Those of an unchecked crop are the detector's own."""
        loop, arrived = asyncio.get_running_loop(), time.monotonic()
        due, detected = arrived + self._deadline, Detections.none()
        try:
            guard = self._guard_at(max(crop.shape)) if self._follows_crops else self.guard
            scene = await loop.run_in_executor(self._detecting, self._detect, crop, guard.detector.size, arrived)
            detected = scene.reported
            # At the deadline, an examination that has not started is taken off the queue.
            examination = loop.run_in_executor(self._examining, _examine, guard, scene, due)
            verdict = await asyncio.wait_for(examination, due - time.monotonic())
        except TimeoutError:
            return Verdict("unchecked", error=f"no verdict within {self._deadline:g} s"), detected
        except Exception as error:
            return Verdict("unchecked", error=first_line(error)), detected
        return verdict, for_frigate(verdict, detected, guard)

    def _detect(self, crop: Pixels, size: int, arrived: float) -> Scene:
        # Frigate has given up on such a crop and sent the next, so a slow detector would fall ever further behind.
        if time.monotonic() - arrived > max(self._deadline, TIMEOUT_SECONDS):
            raise TimeoutError
        return self._detector.with_settings(size=size).look(crop)


def _examine(guard: Guard, scene: Scene, due: float) -> Verdict:
    """The guard's verdict. Once it is `due`, the examination stops after the model's current batch."""

    def stop_if_late(*_: object) -> None:
        if time.monotonic() > due:
            raise TimeoutError

    LISTENER.set(stop_if_late)
    counted = scene.detections.where(scene.detections.scores > guard.detector.confidence)
    return guard.judge(replace(scene, detections=counted), guard.rng_for(scene, 0))


def for_frigate(verdict: Verdict, detected: Detections, guard: Guard) -> Detections:
    """The restored objects and the alarms, with scores that Frigate counts, and then the detector's own boxes.

    An alarm has the class after the detector's last, and the box of the patch.
    """
    restored = verdict.detections.where(verdict.detections.restored)
    names, findings = detected.class_names, verdict.findings
    boxes, scores = [finding.box for finding in findings], [finding.score for finding in findings]
    added = restored + Detections.of(boxes, scores, [len(names)] * len(findings), names)
    threshold = max(THRESHOLD, guard.detector.confidence)
    added = replace(added, scores=threshold + (1 - threshold) * added.scores)
    weak = detected.where(detected.scores <= guard.detector.confidence)
    is_wearer = (geometry.iou(weak.boxes, restored.boxes) >= guard.settings.overlaps.same).any(1)
    ordinary = verdict.detections.where(~verdict.detections.restored)
    return added + ordinary + weak.where(~(is_wearer & weak.is_of(guard.protected)))


def checked_endpoint(endpoint: str, *, allow_remote: bool = False) -> str:
    """The endpoint as ZeroMQ takes it. Raises if binding would replace a file, or open a port to others unasked."""
    if endpoint.startswith("ipc://") and (path := Path(endpoint.removeprefix("ipc://"))).name:
        # ZeroMQ deletes whatever is at the path, even another server's socket.
        with socket.socket(socket.AF_UNIX) as probe:
            if path.exists() and (not path.is_socket() or probe.connect_ex(str(path)) == 0):
                raise PatchcanaryError(f"{path} is a file or a socket in use: give another path")
        return endpoint
    if not (address := re.fullmatch(r"tcp://([^;/]+):(\d+)", endpoint)) or not 0 < int(address[2]) < 65536:
        raise PatchcanaryError("the endpoint must be ipc://PATH or tcp://HOST:PORT, such as tcp://127.0.0.1:5555")
    host = "127.0.0.1" if address[1] == "localhost" else address[1]
    if not allow_remote and not re.fullmatch(r"127(\.\d+){3}|\[::1]", host):
        raise PatchcanaryError(
            "Frigate's protocol has no authentication, so anyone who reaches this address could test patches on the "
            "guard: use 127.0.0.1 or ipc://PATH, or add --allow-remote on a network that you trust"
        )
    return f"tcp://{host}:{address[2]}"


class Server:
    """Answers any number of Frigate's detectors, and counts their requests by outcome."""

    def __init__(self, checker: CropChecker) -> None:
        self.counts: Counter[str] = Counter()
        self._checker = checker
        self._quiet_until: dict[str, float] = {}

    def totals(self) -> str:
        """The counts so far, in words."""
        return ", ".join(f"{self.counts[name]} {name}" for name in ("clean", "attacked", "unchecked", "refused"))

    async def run_until_signal(self, endpoint: str) -> None:
        """`run`, until the process is interrupted or terminated."""
        serving = asyncio.create_task(self.run(endpoint))
        for number in (signal.SIGINT, signal.SIGTERM):
            serving.get_loop().add_signal_handler(number, serving.cancel)
        with suppress(asyncio.CancelledError):
            await serving

    async def run(self, endpoint: str) -> None:
        """Serve on an endpoint from `checked_endpoint`, until the task is cancelled."""
        zmq = import_extra("zmq", "zmq")
        with import_extra("zmq.asyncio", "zmq").Context() as context, context.socket(zmq.ROUTER) as router:
            router.maxmsgsize, router.rcvhwm = LARGEST_MESSAGE_BYTES, _MOST_QUEUED_FOR_A_CLIENT
            router.linger, router.ipv6 = 0, endpoint.startswith("tcp://[")
            try:
                router.bind(endpoint)
            except zmq.ZMQError as error:
                raise PatchcanaryError(f"cannot listen on {endpoint}: {zmq.strerror(error.errno)}") from None
            alarm_class = len(self._checker.guard.detector.class_names)
            log.info("Serving on %s. An alarm is class %d: add that to Frigate's labelmap.", endpoint, alarm_class)
            await asyncio.gather(*(self._serve(router) for _ in range(_MOST_REQUESTS_AT_ONCE)))

    async def _serve(self, router: Any) -> None:
        while True:
            parts = await router.recv_multipart()
            # An empty part ends the return address. An answer to a client that has left is dropped.
            start = parts.index(b"") + 1 if b"" in parts else 1
            await router.send_multipart([*parts[:start], await self._answer(parts[start:])])
            await asyncio.sleep(0)  # A flood of bad requests never waits, and would keep the deadlines from firing.

    async def _answer(self, request: list[bytes]) -> bytes:
        try:
            if (crop := read_request(request)) is None:
                return MODEL_READY
            verdict, detections = await self._checker.check(crop)
            outcome, cause = str(verdict.status), verdict.error or "a patch hides something"
            answer = encode_answer(detections, shape_of(crop))
        except PatchcanaryError as error:
            outcome, cause, answer = "refused", str(error), json.dumps({"error": str(error)}).encode()
        self.counts[outcome] += 1
        if outcome != "clean" and time.monotonic() >= self._quiet_until.get(outcome, 0):
            self._quiet_until[outcome] = time.monotonic() + _SECONDS_BETWEEN_LINES
            log.warning("A crop was %s: %s. So far: %s", outcome, cause, self.totals())
        return answer
