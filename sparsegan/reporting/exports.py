"""Render a comparison as Markdown, LaTeX, CSV and HTML."""

from pathlib import Path

import pandas as pd

from sparsegan.evaluation.summary import get_protocol
from sparsegan.reporting import markup
from sparsegan.reporting.compare import Comparison
from sparsegan.reporting.curves import plot_accuracy_curves, plot_success_curves
from sparsegan.reporting.imperceptibility import plot_imperceptibility
from sparsegan.reporting.pages import render_template
from sparsegan.runs.tables import to_csv
from sparsegan.utils.errors import ConfigError
from sparsegan.utils.files import write_text


def render_markdown(comparison: Comparison) -> str:
    sections = markup.format_markdown_sections(comparison.tables)
    return "\n\n".join([*sections, *map(markup.escape_markdown, comparison.notes)]) + "\n"


def render_latex(comparison: Comparison) -> str:
    lines = [r"% Needs \usepackage{booktabs}"]
    for title, table in comparison.tables.items():
        lines += ["", markup.format_latex_comment(title), markup.format_latex_table(table)]
    for footnote in comparison.footnotes:
        lines += ["", markup.escape_latex(footnote)]
    return "\n".join([*lines, *map(markup.format_latex_comment, comparison.notes)]) + "\n"


def render_csv(comparison: Comparison) -> str:
    return to_csv(pd.DataFrame(comparison.rows))


def render_html(comparison: Comparison) -> str:
    figures = []
    for unit, results in comparison.curves.items():
        accuracy_inputs = {
            name: (results[name], run.tested_sizes)
            for name, run in comparison.runs.items()
            if run.unit == unit and get_protocol(run).accuracy_sizes
        }
        if accuracy_inputs:
            figures.append(plot_accuracy_curves(accuracy_inputs, unit))
        figures.append(plot_success_curves(results, unit))
    figures += plot_imperceptibility(comparison.runs).values()
    return render_template("compare.html", comparison=comparison, figures=figures)


RENDERERS = {"md": render_markdown, "tex": render_latex, "csv": render_csv, "html": render_html}


def export_comparison(comparison: Comparison, output_directory: Path) -> None:
    """Write comparison.md, .tex, .csv and .html."""
    if output_directory.is_file():
        raise ConfigError(f"--out must be a directory, got the file {output_directory}.")
    for suffix, render in RENDERERS.items():
        write_text(output_directory / f"comparison.{suffix}", render(comparison))
