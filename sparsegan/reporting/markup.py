"""Render tables as Markdown and LaTeX, with user-provided text escaped."""

import re
import unicodedata

from sparsegan.reporting.text import BoldCell, Table

_LATEX_ESCAPES = {
    **{char: "\\" + char for char in "&%$#_{}"},
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}",
    "\N{DAGGER}": r"\dag{}",
    "∞": r"$\infty$", "±": r"$\pm$", "≤": r"$\le$", "≥": r"$\ge$", "\N{SCRIPT SMALL L}": r"$\ell$",
    # pdflatex supports Greek letters only in math mode.
    **{
        char: f"$\\{unicodedata.name(char).split()[-1].lower().replace('lamda', 'lambda')}$"
        for char in "αβγδεζηθικλμνξπρστυφχψω"
    },
}  # fmt: skip


def escape_markdown(cell: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(cell.split()))
    return f"**{escaped}**" if isinstance(cell, BoldCell) else escaped


def format_markdown_sections(tables: dict[str, Table], heading_prefix: str = "##") -> list[str]:
    """Return each table under a heading with its key."""
    sections = []
    for title, (header, rows) in tables.items():
        lines = [f"{heading_prefix} {escape_markdown(title)}", ""]
        for row in (header, ["---"] * len(header), *rows):
            lines.append(f"| {' | '.join(map(escape_markdown, row))} |")
        sections.append("\n".join(lines))
    return sections


def escape_latex(cell: str) -> str:
    escaped = " ".join(cell.split()).translate(str.maketrans(_LATEX_ESCAPES))
    return rf"\textbf{{{escaped}}}" if isinstance(cell, BoldCell) else escaped


def format_latex_row(cells: list[str]) -> str:
    return " & ".join(map(escape_latex, cells)) + r" \\"


def format_latex_tabular(alignment: str, header_lines: list[str], body_lines: list[str]) -> str:
    lines = [r"\toprule", *header_lines, r"\midrule", *body_lines, r"\bottomrule"]
    return "\n".join([rf"\begin{{tabular}}{{{alignment}}}", *lines, r"\end{tabular}"])


def format_latex_table(table: Table) -> str:
    header, rows = table
    body_lines = list(map(format_latex_row, rows))
    return format_latex_tabular("l" * len(header), [format_latex_row(header)], body_lines)


def format_latex_comment(note: str) -> str:
    return f"% {' '.join(note.split())}"
