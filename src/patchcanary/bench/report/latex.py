"""The tables in LaTeX, with booktabs. They compile with plain pdfLaTeX whatever a name holds."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace

from patchcanary.bench.report.grids import Grid, grids_of
from patchcanary.bench.report.rows import BY_IMAGE, Results

_MOST_LETTERS, _MOST_ROWS = 110, 45
"""What fits across and down a page in a small font."""
_COMMANDS = {
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\`{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{"\u2013": "--", BY_IMAGE: r"$^\dagger$"},
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    **{letter: letter for letter in "ßæÆœŒøØłŁ\u0131"},
}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327", "`'^~=u.\"rHvdc", strict=True)
)
_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx}
\setlength{\parindent}{0pt}
% Shrinks a table that is wider than the page.
\newcommand{\fitted}[1]{\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{\footnotesize#1}}
\begin{document}
"""


def as_latex(results: Results) -> str:
    """Each table as a bare `tabular` for a paper, under a comment with its title and note."""
    tables = (f"% {escaped(it.title)}. {escaped(it.note)}\n{_tabular(it)}" for it in _pieces(results))
    return "\n".join(["% Needs \\usepackage{booktabs}. report.tex has the same tables as a whole document.\n", *tables])


def as_latex_document(results: Results) -> str:
    """The same tables with their titles and notes, as a document."""
    tables = (
        f"\\begin{{minipage}}{{\\linewidth}}\n\\textbf{{{escaped(it.title)}.}} {escaped(it.note)}\\par\\smallskip\n"
        f"\\fitted{{{_tabular(it)}}}\n\\end{{minipage}}\\par\\bigskip\n"
        for it in _pieces(results)
    )
    return "\n".join([_PREAMBLE, *tables, "\\end{document}\n"])


def is_own_document(content: bytes) -> bool:
    """Whether a file starts as those of `as_latex_document` do."""
    return content.startswith(_PREAMBLE.encode())


def escaped(text: str) -> str:
    r"""Text on one line. A letter that LaTeX's default fonts lack would stop it, and so becomes its code point.

    >>> print(escaped("café_人"))
    caf\'{e}\_{[}U+4EBA{]}
    """
    line = unicodedata.normalize("NFC", " ".join(text.split()))
    # Two hyphens would be set as one dash.
    return "{}".join("".join(map(_letter, part)) for part in re.split("(?<=-)(?=-)", line))


def _letter(letter: str) -> str:
    base, *marks = list(unicodedata.normalize("NFD", letter))
    if letter in _COMMANDS or " " <= letter <= "~":
        return _COMMANDS.get(letter, letter)
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{base}}}"
    return f"{{[}}U+{ord(letter):04X}{{]}}"


def _pieces(results: Results) -> Iterator[Grid]:
    """The tables, cut into pieces that fit on a page. Each piece repeats the columns that name the rows."""
    for grid in (it for it in grids_of(results) if not it.is_detail):
        cuts = [(top, columns) for top in range(0, len(grid.body), _MOST_ROWS) for columns in _column_groups(grid)]
        for number, (top, columns) in enumerate(cuts, 1):
            head, *body = ([row[it] for it in columns] for row in (grid.head, *grid.body[top : top + _MOST_ROWS]))
            title = grid.title if len(cuts) == 1 else f"{grid.title} ({number} of {len(cuts)})"
            yield replace(grid, title=title, head=head, body=body, lead_rows=0 if top else grid.lead_rows)


def _column_groups(grid: Grid) -> list[list[int]]:
    widths = [max(map(len, column)) + 2 for column in zip(grid.head, *grid.body, strict=True)]
    # Long names must not leave each value a table of its own.
    room = max(_MOST_LETTERS - sum(widths[: grid.labels]), _MOST_LETTERS // 2)
    groups: list[list[int]] = [[]]
    for column in range(grid.labels, len(widths)):
        if groups[-1] and sum(widths[it] for it in (*groups[-1], column)) > room:
            groups.append([])
        groups[-1].append(column)
    return [[*range(grid.labels), *group] for group in groups]


def _tabular(grid: Grid) -> str:
    def lines(rows: Sequence[Sequence[str]]) -> str:
        return "".join(" & ".join(map(escaped, row)) + " \\\\\n" for row in rows)

    alignment = "l" * grid.labels + "r" * (len(grid.head) - grid.labels)
    blocks = [grid.head], grid.body[: grid.lead_rows], grid.body[grid.lead_rows :]
    rules = "\\midrule\n".join(lines(it) for it in blocks if it)
    return f"\\begin{{tabular}}{{{alignment}}}\n\\toprule\n{rules}\\bottomrule\n\\end{{tabular}}\n"
