"""Write a grid's tables as LaTeX, Markdown and CSV, its figures as PDF and PNG, and grid.html."""

from pathlib import Path

import matplotlib as mpl
import pandas as pd

from sparsegan.reporting import markup
from sparsegan.reporting.grid import GridResults, GridTable
from sparsegan.reporting.grid_figures import plot_grid_figures
from sparsegan.reporting.pages import render_template
from sparsegan.runs.tables import to_csv
from sparsegan.utils.files import write_atomically, write_text

_BAND_CAPTION = "Lines and points are means over seeds, and bands are their ranges."
_LATEX_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx}
\begin{document}
\input{tables}"""


def export_grid(results: GridResults, output_directory: Path) -> None:
    figures = plot_grid_figures(results)
    for name, (_, figure) in figures.items():
        for suffix in ("pdf", "png"):
            path = output_directory / f"{name}.{suffix}"
            # Publishers reject matplotlib's default Type 3 fonts.
            with write_atomically(path) as file, mpl.rc_context({"pdf.fonttype": 42}):
                figure.savefig(file, format=suffix, dpi=150)

    tables, analysis_tables = results.build_tables(), results.build_analysis_tables()
    latex_blocks, markdown_blocks = [r"% Needs \usepackage{booktabs,graphicx}"], []
    for table in tables:
        caption = " ".join([f"{table.title}.", table.caption, *table.footnotes])
        latex_blocks.append(_format_latex_float(caption, _format_grouped_tabular(table)))
        markdown_blocks += [f"## {table.title}", table.caption]
        markdown_blocks += markup.format_markdown_sections(table.split_by_model(), "###")
        markdown_blocks += map(markup.escape_markdown, table.footnotes)
    for title, content in analysis_tables.items():
        latex_blocks.append(_format_latex_float(title, markup.format_latex_table(content)))
    markdown_blocks += markup.format_markdown_sections(analysis_tables)
    notes = results.list_notes()
    latex_figures = [_format_latex_figure(name, caption) for name, (caption, _) in figures.items()]
    context = {"tables": tables, "analysis_tables": analysis_tables, "figures": figures.values()}
    files = {
        "tables.tex": "\n\n".join([*latex_blocks, *map(markup.format_latex_comment, notes)]),
        "grid.tex": "\n".join([_LATEX_PREAMBLE, *latex_figures, r"\end{document}"]),
        "tables.md": "\n\n".join([*markdown_blocks, *map(markup.escape_markdown, notes)]),
        "runs.csv": to_csv(pd.DataFrame(results.list_run_metrics())),
        "grid.html": render_template("grid.html", **context, results=results, bands=_BAND_CAPTION),
    }
    for name, file_content in files.items():
        write_text(output_directory / name, file_content.rstrip() + "\n")


def _format_grouped_tabular(table: GridTable) -> str:
    """Group the columns by model, and the rows by threat model."""
    column_count, start = len(table.header), 2
    headings, rules, body = [""], [], list[str]()
    for model, span in table.model_spans.items():
        headings.append(rf"\multicolumn{{{span}}}{{c}}{{{markup.escape_latex(model)}}}")
        rules.append(rf"\cmidrule(lr){{{start}-{start + span - 1}}}")
        start += span
    for threat_model, rows in table.row_groups.items():
        if body:
            body.append(r"\midrule")
        if threat_model:
            body.append(rf"\multicolumn{{{column_count}}}{{l}}{{\emph{{{threat_model}}}}} \\")
        body += map(markup.format_latex_row, rows)
    header = [" & ".join(headings) + r" \\", " ".join(rules), markup.format_latex_row(table.header)]
    return markup.format_latex_tabular("l" + "r" * (column_count - 1), header, body)


def _format_latex_float(caption: str, tabular: str) -> str:
    """Return a table environment that is scaled down to the line width if it is wider."""
    resize = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    lines = [rf"\caption{{{markup.escape_latex(caption)}}}", r"\smallskip", resize, tabular + "}"]
    return "\n".join([r"\begin{table}[htbp]", r"\centering", *lines, r"\end{table}"])


def _format_latex_figure(name: str, caption: str) -> str:
    size = r"width=\linewidth,height=0.4\textheight,keepaspectratio"
    lines = [rf"\includegraphics[{size}]{{{name}}}", rf"\caption{{{caption} {_BAND_CAPTION}}}"]
    return "\n".join([r"\begin{figure}[htbp]", r"\centering", *lines, r"\end{figure}"])
