"""How a camera is watched. Times are in seconds of the camera's own clock, and lengths in the detector's pixels.

What decides an incident is not here: the sequential test is fitted, and stored in the guard file.
"""

from pydantic import BaseModel, Field


class MonitorSettings(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The defaults are the ones that protection and speed are measured with."""

    change_level: int = 10
    """A pixel has changed when it differs by more than this, out of 255, from the last searched frame."""
    background_seconds: float = 20.0
    """How long the background takes to forget."""
    search_gap: tuple[float, float] = (0.08, 0.16)
    """The range of the time between two searches for suspects. A detection that comes or goes brings one sooner."""
    full_check: tuple[float, float] = (1.0, 3.0)
    """The range of the time between two frames that get the hardened copy and the segmenter whole, changed or not."""

    top_speed: float = 0.4
    """How fast a new track may move, in the picture's longer sides a second."""
    lost_seconds: float = 1.0
    """How long an object that is no longer found stays a suspect."""

    pixels_a_second: float = Field(default=600_000, gt=0)
    """The budget: the area of the windows that a camera may have examined. A 640 x 384 frame has 245,760."""
    likely: float = Field(default=0.45, gt=0)
    """A new suspect this likely, by its size and its source, is examined at once, or else the frame is unchecked."""
    wait: float = 0.15
    """Other suspects wait about this long divided by their likelihood. The wait doubles each time one is cleared."""
    longest_wait: float = 8.0
    patience: float = 0.5
    """A suspect is overdue once it has been due for this long divided by its likelihood."""
    incident_gap: float = 0.5
    """The time between two examinations of an open incident's wearer."""

    quiet_seconds: float = 4.0
    """An incident ends after this much checked time in which its wearer was not found hidden."""
    still_hidden_odds: float = -4.0
    """An open incident's wearer is still hiding if they are found with these log-odds over the guard's threshold."""
    missed_seconds: float = 1.0
    """A moving object that is surely there gets a notice after it has been missed this much longer than detected."""
    most_discount: float = 5.0
    """The most log-odds that are forgiven to a thing which clean footage showed to be harmless."""
