"""`report.html`: one page that needs no other file."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
from jinja2 import Environment, PackageLoader, StrictUndefined

from patchcanary.bench.exports import TABLES, flat
from patchcanary.ops.pixels import Pixels, shrink

_SIDE, _QUALITY = 320, 80


@dataclass(frozen=True)
class Picture:
    """One of the report's gallery, which groups them by `heading`. `jpeg` is in Base64."""

    heading: str
    caption: str
    jpeg: str

    @classmethod
    def of(cls, pixels: Pixels, heading: str, caption: str) -> "Picture":
        """From an (H, W, 3) image of any size."""
        _, jpeg = cv2.imencode(".jpg", shrink(pixels, _SIDE)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, _QUALITY])
        return cls(heading, caption, base64.b64encode(jpeg.tobytes()).decode())


def render_report(results: Mapping[str, Any], gallery: Sequence[Picture] = ()) -> str:
    """The page for what a `results.json` holds."""
    environment = Environment(
        loader=PackageLoader("patchcanary.bench", "."),
        autoescape=True,
        extensions=["jinja2.ext.do"],
        undefined=StrictUndefined,
    )
    tables = {name: results[name] for name in TABLES}
    template = environment.get_template("report.html.jinja")
    return template.render(settings=results["settings"], tables=tables, gallery=gallery, flat=flat)
