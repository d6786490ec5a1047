"""Writing `report.html` and `selftest.json`."""

from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.core.wording import clip_time
from patchcanary.media.outputs import OutputFolder
from patchcanary.media.photos import spread
from patchcanary.selftest.answers import answers
from patchcanary.selftest.results import Results

PAGE, DATA = "report.html", "selftest.json"
_PICTURES, _MOST_OF_MISSES = 6, 3


def prepare_folder(out: Path) -> None:
    """Make the folder. It may hold an earlier selftest, which is replaced, but no other report."""
    OutputFolder(out)
    if (out / PAGE).exists() and not (out / DATA).exists():
        raise PatchcanaryError(f"{out} holds a {PAGE} that is not a selftest's: name another folder")


def write_report(results: Results, out: Path) -> None:
    """The page holds its own pictures, and loads nothing."""
    missed = spread([it for it in results.attempts if it.caught is False], _MOST_OF_MISSES)
    caught = sorted((it for it in results.attempts if it.caught), key=lambda it: -it.height)
    environment = Environment(
        loader=PackageLoader("patchcanary.selftest", "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {
        "jpeg": lambda content: f"data:image/jpeg;base64,{b64encode(content).decode()}",
        "percent": "{:.0%}".format,
        "clip_time": clip_time,
    }
    page = environment.get_template("report.html.jinja").render(
        dict(results), answers=answers(results), pictured=[*spread(caught, _PICTURES - len(missed)), *missed]
    )
    write_atomically(out / DATA, results.model_dump_json(indent=1).encode())
    write_atomically(out / PAGE, page.encode())
