"""Where a probe goes, and the window in which the detector sees it."""

from typing import Literal

import torch
from numpy.random import Generator
from pydantic import BaseModel, Field
from torch import Tensor

from patchcanary.core import boxes as geometry
from patchcanary.core.windows import Window

POSITIONS = {"centre": (0, 0), "up": (0, -1), "down": (0, 1), "left": (-1, 0), "right": (1, 0)}


class Framing(BaseModel, frozen=True):
    """Lengths are in the window's pixels. The window is scaled to the suspect, so one probe fits every size."""

    window: int | None = Field(ge=32, le=1024)
    """The window's side. None shows the whole frame unscaled, as the paper does."""
    probe: int = Field(ge=8, le=512)
    step: float = Field(0, ge=0, le=512)
    """How far the four outer positions lie from the centre. The paper's is 3/8 of the probe."""
    fill: float = Field(1, gt=0, le=8)
    """The share of the window's side that the suspect takes up, measured `by` its longer side or its root area."""
    by: Literal["side", "area"] = "side"
    max_zoom: float = Field(1, gt=0, le=8)
    jitter: float = Field(0, ge=0, le=0.5)
    """The largest random change of the probe's size and of the zoom."""

    def stage(self, suspect: Tensor, frame: tuple[int, int], rng: Generator) -> tuple[Window, Tensor]:
        """A window on the suspect, and a random place for the probe in it, wholly inside the frame."""
        window = self._window(suspect, frame, rng)
        direction = torch.tensor(list(POSITIONS.values())[rng.integers(len(POSITIONS))])
        side = min(round(self.probe * (1 + rng.uniform(-self.jitter, self.jitter))), window.height, window.width)
        corner = (geometry.centres(window.from_frame(suspect)) + self.step * direction - side / 2).round()
        visible = window.from_frame(geometry.clip(window.box, *frame)).round()
        origin = visible[:2].repeat(2)
        width, height = geometry.sizes(visible).tolist()
        place = geometry.shift_inside(torch.cat([corner, corner + side]) - origin, height, width) + origin
        return window, geometry.shift_inside(place, window.height, window.width)

    def _window(self, suspect: Tensor, frame: tuple[int, int], rng: Generator) -> Window:
        if self.window is None:
            return Window(torch.tensor([0.0, 0.0, frame[1], frame[0]]), *frame)
        extent = geometry.sizes(suspect).max() if self.by == "side" else geometry.areas(suspect).sqrt()
        zoom = min(self.fill * self.window / max(float(extent), 1), self.max_zoom)
        zoom = max(zoom * (1 + rng.uniform(-self.jitter, self.jitter)), self.window / max(frame))
        return Window.around(geometry.centres(suspect), zoom, (self.window, self.window), frame)


def canary_framing(probe: int) -> Framing:
    """Close up: a canary needs the patch around it, not the whole wearer."""
    window = 32 * round(probe * 8 / 3 / 32)
    return Framing(window=window, probe=probe, step=probe * 3 / 8, fill=1.3, by="area", max_zoom=2.5, jitter=0.1)


def woodpecker_framing(probe: int) -> Framing:
    """Wide enough for the whole of the hidden object."""
    window = 32 * round(probe * 4 / 32)
    return Framing(window=window, probe=probe, step=probe / 4, fill=0.8, by="side", max_zoom=1.3, jitter=0.1)
