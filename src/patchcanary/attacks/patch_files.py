"""Patches on disk: the shipped ones, new ones with the settings that made them, and pages for printing."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import ASSETS, write_atomically
from patchcanary.media.images import read_picture
from patchcanary.ops.pixels import Pixels

_KEY = "patchcanary"
_DOTS_PER_INCH, _CENTIMETRES_PER_INCH = 150, 2.54
_MAX_CENTIMETRES = 120
STARTS = ("yolov8n-dog", "yolov8n-lure", "yolov8n-naturalistic")


def require_free(out: Path) -> None:
    """Raise unless a patch may be written to `out`. The only file that may be overwritten is another patch."""
    if out.suffix.lower() != ".png":
        raise PatchcanaryError(f"{out} must end in .png: a lossy format would weaken the patch")
    if out.is_file() and f"{_KEY}\0".encode() not in out.read_bytes():
        raise PatchcanaryError(f"{out} exists and is not a patch from `attack train`: give --out another name")


def write_patch(out: Path, patch: Pixels, settings: dict[str, Any]) -> None:
    """Write a PNG of an (h, w, 3 or 4) patch, with the settings as JSON in a text chunk."""
    notes, buffer = PngImagePlugin.PngInfo(), io.BytesIO()
    # A patch gets passed around, so paths are cut to file names, which do not reveal its maker's folders.
    notes.add_itxt(_KEY, json.dumps(settings, default=lambda path: path.name))
    Image.fromarray(patch).save(buffer, "PNG", pnginfo=notes)
    write_atomically(out, buffer.getvalue())


def write_print(patch: Path, out: Path, centimetres: float, tiles: int = 1) -> None:
    """Write a PDF or PNG that is `centimetres` wide on paper, with the patch repeated `tiles` times each way."""
    if out.suffix.lower() not in (".pdf", ".png"):
        raise PatchcanaryError(f"{out} must end in .pdf or .png")
    if out.exists():
        raise PatchcanaryError(f"{out} exists: give --out another name")
    picture = np.tile(read_picture(patch), (tiles, tiles, 1))
    tall = centimetres * picture.shape[0] / picture.shape[1]
    if not (centimetres >= 1 and max(centimetres, tall) <= _MAX_CENTIMETRES):
        size = f"{centimetres:g} x {tall:g}"
        raise PatchcanaryError(f"a print must be from 1 to {_MAX_CENTIMETRES} cm each way, not {size}")
    ink = Image.fromarray(picture).convert("RGBA")
    on_paper = Image.alpha_composite(Image.new("RGBA", ink.size, "white"), ink).convert("RGB")
    width, height = (max(round(side / _CENTIMETRES_PER_INCH * _DOTS_PER_INCH), 1) for side in (centimetres, tall))
    page, buffer = on_paper.resize((width, height), Image.Resampling.BILINEAR), io.BytesIO()
    dots = width / centimetres * _CENTIMETRES_PER_INCH
    page.save(buffer, out.suffix[1:].upper(), dpi=(dots, dots), quality=98, subsampling=0)
    write_atomically(out, buffer.getvalue())


def shipped_patches() -> dict[str, Pixels]:
    """The package's (h, w, 3) patches by name, such as `yolov8n-plain`. `scripts/make_patches.py` remakes them."""
    return {path.stem: read_picture(path) for path in sorted((ASSETS / "patches").glob("*.png"))}


def starting_patch(number: int = 0) -> Pixels:
    """A shipped patch to start an attack from. A real attacker would start from a published patch too."""
    return shipped_patches()[STARTS[number]]
