"""Rendering of tables as plain text, HTML, Markdown and LaTeX."""

import re
from collections.abc import Callable, Collection, Sequence
from html import escape
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

_LATEX_ESCAPES = str.maketrans(
    {character: rf"\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
)


class TextTable(NamedTuple):
    """A table of preformatted strings."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def to_text(self) -> str:
        lines = [[strip_control_characters(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        return "\n".join("  ".join(map(set_cell_size, line, widths, strict=True)).rstrip() for line in lines)

    def to_html(self) -> str:
        head = "".join(f"<th>{escape(cell)}</th>" for cell in self.header)
        body = "".join(f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in self.rows)
        return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"

    def to_markdown(self, bold: Collection[tuple[int, int]] = ()) -> str:
        """Render as Markdown. `bold` contains the (row, column) indices of the cells to emphasize."""

        def escape_markdown(cell: str) -> str:
            # Intraword underscores, and brackets that do not form a link, need no escaping.
            return re.sub(r"[\\`*|<>&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]", r"\\\g<0>", cell)

        header, *rows = self._format_cells(escape_markdown, "**{}**", bold)
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))

    def to_latex(self, bold: Collection[tuple[int, int]] = ()) -> str:
        """Render as a `tabular` environment with booktabs rules."""

        def escape_latex(cell: str) -> str:
            # A leading "[" or "*" would be parsed as an argument of the preceding line break.
            text = re.sub(r"^[\[*]", r"{\g<0>}", cell.translate(_LATEX_ESCAPES))
            return re.sub(r"(?<![\w-])-(?=\d)", "$-$", text)

        header, *rows = (" & ".join(row) + r" \\" for row in self._format_cells(escape_latex, r"\textbf{{{}}}", bold))
        begin_line = rf"\begin{{tabular}}{{l{'c' * (len(self.header) - 1)}}}"
        return "\n".join([begin_line, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])

    def _format_cells(
        self, escape_cell: Callable[[str], str], bold_template: str, bold: Collection[tuple[int, int]]
    ) -> list[list[str]]:
        return [
            [
                (bold_template if (row, column) in bold else "{}").format(escape_cell(strip_control_characters(cell)))
                for column, cell in enumerate(cells)
            ]
            for row, cells in enumerate((self.header, *self.rows), -1)
        ]


def strip_control_characters(text: str) -> str:
    """Replace control characters with a space, so that untrusted text cannot inject terminal escape sequences."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)
