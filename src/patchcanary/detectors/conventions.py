"""What an ONNX file does not say about itself: its colour order, the range of its pixels and the unit of its boxes."""

from dataclasses import dataclass, replace
from typing import Any

from patchcanary.core.errors import PatchcanaryError
from patchcanary.ops.arrays import array_namespace
from patchcanary.ops.boxes import Array

UNIT, BYTES, IMAGENET, SIGNED = "0..1", "0..255", "imagenet", "-1..1"
RANGES = {
    UNIT: ((0, 0, 0), (255, 255, 255)),
    BYTES: ((0, 0, 0), (1, 1, 1)),
    IMAGENET: ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    SIGNED: ((127.5, 127.5, 127.5), (127.5, 127.5, 127.5)),
}
"""What is taken from red, green and blue in 0..255, and what they are then divided by."""

_WORDS: dict[str, tuple[str, Any]] = {
    "rgb": ("bgr", False),
    "bgr": ("bgr", True),
    **{name: ("pixels", name) for name in RANGES},
    "pixel-boxes": ("relative_boxes", False),
    "relative-boxes": ("relative_boxes", True),
}


@dataclass(frozen=True)
class Convention:
    """How a graph wants its pixels, and whether its boxes are shares of the input's sides in place of pixels.

    >>> str(Convention().told("bgr, 0..255"))
    'bgr,0..255,pixel-boxes'
    """

    bgr: bool = False
    pixels: str = UNIT
    relative_boxes: bool = False

    def __str__(self) -> str:
        return ",".join(word for word, (field, value) in _WORDS.items() if getattr(self, field) == value)

    def told(self, text: str) -> "Convention":
        """This convention, but for what the words of `--convention` state."""
        stated: dict[str, Any] = {}
        for word in text.lower().replace(",", " ").split() or [""]:
            if word not in _WORDS:
                raise PatchcanaryError(f"--convention takes words from {', '.join(_WORDS)}, not {word!r}")
            field, value = _WORDS[word]
            if stated.setdefault(field, value) != value:
                raise PatchcanaryError(f"--convention {text} contradicts itself: leave out {word} or its opposite")
        return replace(self, **stated)

    def prepare(self, planes: Array) -> Array:
        """The graph's input, from (B, 3, H, W) RGB values in 0..255, as a NumPy array or a tensor."""
        xp = array_namespace(planes)
        offset, spread = (xp.asarray(it, dtype=xp.float32, device=planes.device) for it in RANGES[self.pixels])
        if self.pixels in (IMAGENET, SIGNED):
            planes = planes - offset[:, None, None]
        if self.pixels != BYTES:
            planes = planes * (1 / spread[:, None, None])
        return xp.flip(planes, axis=1) if self.bgr else planes
