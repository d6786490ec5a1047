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
# A burnt-in clock runs on over a black or frozen picture, so the top and the bottom are left out.
_CLOCK_MARGIN = 0.14
_BREAK_OVER_GAPS, _MOST_SECONDS_OF_A_BREAK = 3, 1.0

_MASK_BELOW, _LARGEST_MASK_SHARE = 3.0, 0.8
_LIGHTING_DEGREE, _LIGHTING_RIDGE = 4, 0.0003
# What counts as detail, in grey levels of the thumbnail: it must stand out from the noise and from the lighting.
_FAINTEST_DETAIL, _DETAIL_OVER_NOISE, _MOST_NOISE = 0.6, 1.5, 4.0
_MOST_NOISE_BESIDE_MASK = 1.5
_DETAIL_OF_CONTRAST, _DETAIL_OF_BRIGHTNESS = 0.2, 0.008
_BLANK_BELOW_SHARE = 0.03

_TEXTURE_SIZE, _TEXTURE_OF_CONTRAST = (80, 60), 0.1
_VIEW_MEMORY_SECONDS = 30.0
_PLAIN_BELOW_SHARE, _LOST_BELOW_SHARE = 0.2, 0.35

_MOTION_LEVELS = 12
# This is a mean over single pixels. An encoder changes a frozen picture by less, and sensor noise by more.
_SAME_PICTURE_LEVELS = 0.25
_PICTURES_KEPT = 24
_THAWED_AFTER_SECONDS = 3.0


class Blindness:
    """Follows one camera. Give it each frame with its time, in order. Time in which no frames came does not count.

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
        self._usual_view = _UsualView()
        self._blank_seconds = 0.0
        self._blank_reason: BlindReason | None = None
        self._time: float | None = None
        self._gap = 0.0

    def update(self, frame: NDArray[np.uint8], time: float, *, shows_object: bool = False) -> BlindReason | None:
        """Take in an (H, W, 3) RGB frame of any size at `time` seconds on any clock, and give `reason`.

        With `shows_object`, the caller has found something in the frame, so it is not blank however plain it is.
        """
        seconds = self._advance(time)
        # Single pixels keep the sensor's noise, and cost the same for a frame of any size.
        sample = cv2.cvtColor(cv2.resize(frame, _SAMPLE_SIZE, interpolation=cv2.INTER_NEAREST), cv2.COLOR_RGB2GRAY)
        thumbnail = cv2.resize(sample.astype(np.float32), _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
        blank: BlindReason | None = None
        if (_is_smooth(thumbnail) or self._usual_view.update(sample, seconds)) and not shows_object:
            blank = "black" if thumbnail.mean() < _BLACK_BELOW else "covered"
        self._add_blank_time(blank, seconds)
        self.reason = self._blank_reason
        if self._repeats:
            self.repeated = self._repeats.update(_without_clock(sample)[::2], _without_clock(thumbnail), seconds)
            if self._repeats.frozen and not blank:
                self.reason = self.reason or "frozen"
        return self.reason

    def _advance(self, time: float) -> float:
        """Move on to `time`, and give the seconds for which the camera was watched since the previous frame.

        A gap far longer than the one before it is a break, such as time offline. A steadily slow camera has none.
        """
        gap = 0.0 if self._time is None else max(time - self._time, 0.0)
        watched = gap if gap <= _BREAK_OVER_GAPS * self._gap else min(gap, _MOST_SECONDS_OF_A_BREAK)
        self._time, self._gap = time, gap
        return watched

    def _add_blank_time(self, blank: BlindReason | None, seconds: float) -> None:
        """Blank time adds up and clear time takes it away, so a glimpse of the scene does not start the count again."""
        if blank and self.blank:
            self._blank_seconds = min(self._blank_seconds + seconds, BLANK_SECONDS)
        elif not blank and not self.blank:
            self._blank_seconds = max(self._blank_seconds - seconds, 0.0)
        self.blank = blank
        if self._blank_seconds >= BLANK_SECONDS:
            self._blank_reason = self._blank_reason or blank
        elif self._blank_seconds <= BLANK_SECONDS / 2:
            self._blank_reason = None


def _is_smooth(thumbnail: NDArray[np.float32]) -> bool:
    """Whether a small (H, W) grey picture shows only noise, thin text and smooth lighting, outside its black areas.

    Light through a hand or a cloth is smooth, while a dark scene keeps its outlines.
    """
    is_judged = ~_without_clock(_near_black(thumbnail))
    noise = float(np.median(_without_clock(np.abs(thumbnail - cv2.blur(thumbnail, (3, 3))))[is_judged]))
    shapes = _without_clock(cv2.medianBlur(thumbnail, 5))[is_judged]
    terms = _polynomials(*is_judged.shape)[is_judged]
    # Without the ridge, the lighting of a narrow picture between bars would bend enough to follow its scene.
    ridge = _LIGHTING_RIDGE * (~is_judged).sum() * np.eye(terms.shape[1])
    lighting = shapes.mean() + terms @ np.linalg.solve(terms.T @ terms + ridge, terms.T @ (shapes - shapes.mean()))
    # A part of a scene has fewer large shapes than the whole, so less of its fine detail may pass for noise.
    most_noise = _MOST_NOISE if is_judged.all() else _MOST_NOISE_BESIDE_MASK
    threshold = max(
        _FAINTEST_DETAIL,
        _DETAIL_OVER_NOISE * min(noise, most_noise),
        _DETAIL_OF_CONTRAST * float(shapes.std()),
        _DETAIL_OF_BRIGHTNESS * float(shapes.mean()),
    )
    return bool((np.abs(shapes - lighting) > threshold).mean() < _BLANK_BELOW_SHARE)


def _near_black(grey: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Where an (H, W) picture has a privacy mask, a bar or a fisheye's rim, whose outline would pass for detail.

    A picture that is black nearly all over is a night, whose few outlines are all that there is to judge.
    """
    is_near = cv2.dilate((grey < _MASK_BELOW).astype(np.uint8), np.ones((5, 5), np.uint8)) > 0
    return is_near & (_without_clock(is_near).mean() < _LARGEST_MASK_SHARE)


@cache
def _polynomials(height: int, width: int) -> NDArray[np.float64]:
    """The (height, width, terms) surfaces that smooth lighting is a sum of."""
    down, across = np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    return np.polynomial.legendre.legvander2d(down, across, [_LIGHTING_DEGREE] * 2)


class _UsualView:
    """The texture that a camera has shown lately. A cover or a "NO VIDEO" card may have outlines, but loses that.

    A camera that is turned to another scene has a new texture, and one whose light is dimmed has a faint copy.
    """

    def __init__(self) -> None:
        self._pattern: NDArray[np.float32] | None = None
        """For each cell of a coarse grid, from 1 where it was always brighter than its surroundings to -1."""
        self._textured_share = 0.0

    def update(self, sample: NDArray[np.uint8], seconds: float) -> bool:
        """Whether the (H, W) grey picture has lost the usual texture. Any other picture becomes part of the usual."""
        grey = _without_clock(cv2.resize(sample.astype(np.float32), _TEXTURE_SIZE, interpolation=cv2.INTER_AREA))
        # A median follows a straight edge and a gradient, so the outline of a mask or a card has no relief.
        relief = grey - cv2.medianBlur(grey, 5)
        is_textured = np.abs(relief) > max(_FAINTEST_DETAIL, _TEXTURE_OF_CONTRAST * float(grey.std()))
        pattern = np.sign(relief) * is_textured
        # Counting the neighbours too tells a night's scattered outlines from a block of text.
        textured_share = float(cv2.dilate(is_textured.astype(np.uint8), np.ones((3, 3), np.uint8)).mean())
        if self._pattern is None:
            self._pattern, self._textured_share = pattern, textured_share
        is_plain = textured_share < min(_PLAIN_BELOW_SHARE, _LOST_BELOW_SHARE * self._textured_share)
        if is_plain and (self._pattern * np.sign(relief)).sum() < _LOST_BELOW_SHARE * np.abs(self._pattern).sum():
            return True
        weight = min(seconds / _VIEW_MEMORY_SECONDS, 1.0)
        self._pattern += weight * (pattern - self._pattern)
        self._textured_share += weight * (textured_share - self._textured_share)
        return False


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
        """Recent pictures, each with the time when it was first seen, in the order of their last sighting."""
        self._old_picture_at = -np.inf
        self._seconds_watched = 0.0

    def update(self, sample: NDArray[Any], thumbnail: NDArray[Any], seconds: float) -> bool:
        """Whether the frame, which follows `seconds` of watching, has been seen before with no motion since."""
        time = self._seconds_watched = self._seconds_watched + seconds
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
