"""The attack patches that come with the package. `scripts/make_patches.py` remakes them."""

from torch import Tensor

from patchcanary.core.files import ASSETS
from patchcanary.media.images import read_picture

STARTS = ("yolov8n-dog", "yolov8n-lure", "yolov8n-naturalistic")


def shipped_patches() -> dict[str, Tensor]:
    return {path.stem: read_picture(path) for path in sorted((ASSETS / "patches").glob("*.png"))}


def starting_patch(number: int = 0) -> Tensor:
    """What a patch for one photo starts from, as it would take an attacker no time to find such a one."""
    return shipped_patches()[STARTS[number]]
