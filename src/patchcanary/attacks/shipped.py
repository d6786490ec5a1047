"""The attack patches that come with the package. `scripts/make_patches.py` remakes them."""

from patchcanary.core.files import ASSETS
from patchcanary.media.images import read_picture
from patchcanary.ops.pixels import Pixels

STARTS = ("yolov8n-dog", "yolov8n-lure", "yolov8n-naturalistic")


def shipped_patches() -> dict[str, Pixels]:
    """Each (h, w, 3) patch by its name, which is its detector's and then its kind."""
    return {path.stem: read_picture(path) for path in sorted((ASSETS / "patches").glob("*.png"))}


def starting_patch(number: int = 0) -> Pixels:
    """What a patch for one photo starts from, as it would take an attacker no time to find such a one."""
    return shipped_patches()[STARTS[number]]
