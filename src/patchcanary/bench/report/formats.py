"""Templates and CSV. A file's or a class's name stays text in every format."""

import csv
import io
import re
import unicodedata
from base64 import b64encode
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, select_autoescape

from patchcanary.bench.report import tables
from patchcanary.core.wording import counted

_LATEX_COMMANDS = {
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\`{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{"\u2013": "--", tables.BY_IMAGE: r"$^\dagger$"},
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    **{letter: letter for letter in "ßæÆœŒøØłŁ\u0131"},
}
_LATEX_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327", "`'^~=u.\"rHvdc", strict=True)
)


def render(template: str, **values: object) -> str:
    """Fill in the template at this path in the package. It can call the functions of `tables` as `t`."""
    return _ENVIRONMENT.get_template(template).render(values)


def sentences(template: str, **values: object) -> list[str]:
    """The items of a template that is a list, each of which starts a line with `- `."""
    text = _ENVIRONMENT.overlay(finalize=_on_one_line).get_template(template).render(values)
    return [*map(_on_one_line, re.split(r"^ *- ", text, flags=re.MULTILINE)[1:])]


def as_csv(rows: Sequence[tables.Row]) -> str:
    """One table of the results, with each rate's count, total and interval."""
    lines, buffer = [], io.StringIO()
    for row in map(tables.flattened, rows):
        counts = row.pop("counts", {}).items()
        row |= {f"{name}_{part}": value for name, rate in counts if rate for part, value in rate.items()}
        # A spreadsheet would run a name that starts like a formula.
        row |= {
            key: f"'{text}" for key, text in row.items() if isinstance(text, str) and re.match(r"\s*[=+\-@\t\r]", text)
        }
        lines.append({key: value for key, value in row.items() if key != "roc"})
    writer = csv.DictWriter(buffer, list(dict.fromkeys(key for line in lines for key in line)))
    writer.writeheader()
    writer.writerows(lines)
    return buffer.getvalue()


def latex_text(text: str) -> str:
    r"""The text for plain pdfLaTeX. A letter that its fonts lack would stop it, and so becomes its code point.

    >>> print(latex_text("café_人--"))
    caf\'{e}\_{[}U+4EBA{]}-{}-
    """
    # Two hyphens would be set as one dash.
    parts = re.split("(?<=-)(?=-)", unicodedata.normalize("NFC", _on_one_line(text)))
    return "{}".join("".join(map(_latex_letter, part)) for part in parts)


def _latex_letter(letter: str) -> str:
    if letter in _LATEX_COMMANDS or " " <= letter <= "~":
        return _LATEX_COMMANDS.get(letter, letter)
    base, *marks = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _LATEX_ACCENTS:
        return f"\\{_LATEX_ACCENTS[marks[0]]}{{{base}}}"
    return f"{{[}}U+{ord(letter):04X}{{]}}"


def _percent(share: float, decimals: int = 0) -> str:
    return f"{share:.{decimals}%}"


def _on_one_line(value: object) -> str:
    return " ".join(str(value).split())


_ENVIRONMENT = Environment(
    loader=PackageLoader("patchcanary", "."), autoescape=select_autoescape(["html.jinja"]), trim_blocks=True
)
_ENVIRONMENT.globals |= {"t": tables, "counted": counted}
_ENVIRONMENT.filters |= {
    "base64": lambda content: b64encode(content).decode(),
    "latex": latex_text,
    "markdown": lambda text: re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", _on_one_line(text)),
    "percent": _percent,
}
