"""Whether a camera still shows its scene, or is black, covered or frozen."""

from functools import cache
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

BlindReason = Literal["black", "covered", "frozen"]

BLANK_SECONDS = 2.0
"""How long the picture must be blank. A switch to infrared, or a light that goes on, takes less."""
FROZEN_SECONDS = 15.0
"""How long a picture must last. A camera may repeat a still scene exactly until its next key frame."""

_SAMPLE_SIZE, _THUMBNAIL_SIZE = (320, 240), (40, 30)
_BLACK_BELOW = 32
_BLANK_BELOW_SHARE = 0.03
_LIGHTING_DEGREE = 4
# What counts as detail, in grey levels of the thumbnail: it must stand out from the noise and from the lighting.
_FAINTEST_DETAIL, _DETAIL_OVER_NOISE, _MOST_NOISE = 0.6, 1.5, 4.0
_DETAIL_OF_CONTRAST, _DETAIL_OF_BRIGHTNESS = 0.2, 0.008
# A burnt-in clock runs on over a black or frozen picture, so the top and the bottom are left out.
_CLOCK_MARGIN = 0.14
_MOTION_LEVELS = 12
# On average over single pixels. An encoder changes a frozen picture by less, and a sensor a still scene by more.
_SAME_PICTURE_LEVELS = 0.25
_PICTURES_KEPT = 24
_THAWED_AFTER_SECONDS = 3.0


class Blindness:
    """Follows one camera. Give it each frame with its time, in order.

    `frozen_seconds` is None for a file, where a picture that never changes may be meant.

    >>> blindness = Blindness()
    >>> [blindness.update(np.zeros((90, 160, 3), np.uint8), time) for time in (0, 1, 2)]
    [None, None, 'black']
    """

    def __init__(self, *, frozen_seconds: float | None = FROZEN_SECONDS) -> None:
        self.reason: BlindReason | None = None
        """Why the camera is blind, or None while it sees."""
        self.blank: BlindReason | None = None
        """Why the last frame shows nothing, however briefly. Such a frame is no sign that an attack is over."""
        self.repeated = False
        """Whether the last frame repeats an earlier one, which is no such sign either."""
        self._repeats = _Repeats(frozen_seconds) if frozen_seconds else None
        self._blank_seconds = 0.0
        self._blank_reason: BlindReason | None = None
        self._time: float | None = None

    def update(self, frame: NDArray[np.uint8], time: float, *, shows_object: bool = False) -> BlindReason | None:
        """Take in an (H, W, 3) RGB frame of any size at `time` seconds, and give `reason`.

        With `shows_object`, the caller has found something in the frame, so it is not blank however plain it is.
        """
        # Single pixels keep the sensor's noise, and cost the same for a frame of any size.
        sample = cv2.cvtColor(cv2.resize(frame, _SAMPLE_SIZE, interpolation=cv2.INTER_NEAREST), cv2.COLOR_RGB2GRAY)
        thumbnail = cv2.resize(sample.astype(np.float32), _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
        blank: BlindReason | None = None
        if not shows_object and detail_share(thumbnail) < _BLANK_BELOW_SHARE:
            blank = "black" if thumbnail.mean() < _BLACK_BELOW else "covered"
        self._add_blank_time(blank, time)
        self.reason = self._blank_reason
        if self._repeats:
            self.repeated = self._repeats.update(_without_clock(sample)[::2], _without_clock(thumbnail), time)
            if self._repeats.frozen and not blank:
                self.reason = self.reason or "frozen"
        return self.reason

    def _add_blank_time(self, blank: BlindReason | None, time: float) -> None:
        """Blank time adds up and clear time takes it away, so a glimpse of the scene does not start the count again."""
        seconds = 0.0 if self._time is None else max(time - self._time, 0.0)
        if blank and self.blank:
            self._blank_seconds = min(self._blank_seconds + seconds, BLANK_SECONDS)
        elif not blank and not self.blank:
            self._blank_seconds = max(self._blank_seconds - seconds, 0.0)
        self.blank, self._time = blank, time
        if self._blank_seconds >= BLANK_SECONDS:
            self._blank_reason = self._blank_reason or blank
        elif self._blank_seconds <= BLANK_SECONDS / 2:
            self._blank_reason = None


def detail_share(thumbnail: NDArray[np.float32]) -> float:
    """The share, 0..1, of a small (H, W) grey picture that shows more than noise, thin text and smooth lighting.

    Light through a hand or a cloth is smooth, while a dark scene keeps its outlines.
    """
    noise = float(np.median(np.abs(thumbnail - cv2.blur(thumbnail, (3, 3)))))
    shapes = _without_clock(cv2.medianBlur(thumbnail, 5))
    height, width = shapes.shape
    lighting = _polynomial_fit(height) @ shapes @ _polynomial_fit(width)
    threshold = max(
        _FAINTEST_DETAIL,
        _DETAIL_OVER_NOISE * min(noise, _MOST_NOISE),
        _DETAIL_OF_CONTRAST * float(shapes.std()),
        _DETAIL_OF_BRIGHTNESS * float(shapes.mean()),
    )
    return float((np.abs(shapes - lighting) > threshold).mean())


@cache
def _polynomial_fit(length: int) -> NDArray[np.float32]:
    """The (length, length) matrix that turns values into the polynomial that fits them best."""
    powers = np.vander(np.linspace(-1, 1, length), _LIGHTING_DEGREE + 1)
    return (powers @ np.linalg.pinv(powers)).astype(np.float32)


def _without_clock(picture: NDArray[Any]) -> NDArray[Any]:
    margin = round(_CLOCK_MARGIN * len(picture))
    return picture[margin:-margin]


class _Repeats:
    """Finds a frozen picture by its noise: a working sensor never gives the same noise twice.

    An encoder turns one frozen picture into a few that take turns, so several are remembered.
    """

    def __init__(self, frozen_seconds: float) -> None:
        self.frozen = False
        self._frozen_seconds = frozen_seconds
        self._still_thumbnail: NDArray[Any] | None = None
        self._pictures: list[tuple[NDArray[Any], float]] = []
        """Each with the time when it was first seen. The one seen last comes last."""
        self._old_picture_at = -np.inf

    def update(self, sample: NDArray[Any], thumbnail: NDArray[Any], time: float) -> bool:
        """Whether the frame has been seen before, with no motion since."""
        if self._still_thumbnail is None or cv2.norm(thumbnail, self._still_thumbnail, cv2.NORM_INF) > _MOTION_LEVELS:
            self._still_thumbnail, self._pictures, self._old_picture_at = thumbnail, [], -np.inf
        tolerance = _SAME_PICTURE_LEVELS * sample.size
        differences = (cv2.norm(sample, picture, cv2.NORM_L1) for picture, _ in self._pictures)
        match = next((index for index, difference in enumerate(differences) if difference <= tolerance), None)
        picture, first_seen = (sample, time) if match is None else self._pictures.pop(match)
        self._pictures = [*self._pictures[1 - _PICTURES_KEPT :], (picture, first_seen)]
        if time - first_seen >= self._frozen_seconds:
            self._old_picture_at = time
        self.frozen = time - self._old_picture_at <= _THAWED_AFTER_SECONDS
        return match is not None
