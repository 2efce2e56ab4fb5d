"""Self-contained HTML pages, and the report.html of an attack run."""

import base64
import io
from functools import cache
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from PIL import Image

from sparsegan.distortion import visibility
from sparsegan.engine.problem.units import format_unit_name
from sparsegan.evaluation.summary import get_protocol, get_summary, get_upgraded_results
from sparsegan.reporting import advice, classes, text, verdict
from sparsegan.reporting.curves import plot_accuracy_curves, plot_success_curves
from sparsegan.runs.gallery import load_gallery
from sparsegan.runs.run import Run
from sparsegan.utils.files import write_text
from sparsegan.utils.formatting import format_sample_size

_MAX_CLASSES = 1001
_MAX_CLASS_PAIRS = 15


def encode_data_uri(image: Image.Image | Figure) -> str:
    """Encode a plot as SVG, and a PIL image as PNG or, if it is large and noisy, as JPEG."""
    buffer = io.BytesIO()
    if isinstance(image, Figure):
        subtype = "svg+xml"
        image.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    else:  # keeps a gallery of noise images under 10 MB
        is_noisy = image.width * image.height > 75_000 and image.getcolors(2**15) is None
        subtype = "jpeg" if is_noisy else "png"
        image.save(buffer, subtype, compress_level=2, quality=98, subsampling=0)
    return f"data:image/{subtype};base64,{base64.b64encode(buffer.getvalue()).decode()}"


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("sparsegan.reporting"), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {"data_uri": encode_data_uri, "percent": text.format_percent}
    environment.tests["bold"] = lambda cell: isinstance(cell, text.BoldCell)
    return environment


def render_template(template_name: str, **context: Any) -> str:
    return _get_environment().get_template(template_name).render(**context)


def plot_run_curve(run: Run) -> tuple[Figure, str]:
    """Plot accuracy against size, or success if the run reports no sizes. Also name the metric."""
    protocol = get_protocol(run)
    if protocol.reported_sizes:
        figure = plot_accuracy_curves({"": (get_upgraded_results(run), run.tested_sizes)}, run.unit)
        return figure, text.format_metric_name(protocol.targeted)
    return plot_success_curves({"": run.results}, run.unit), "Success rate"


def _build_class_sections(run: Run) -> dict[str, Any]:
    return {
        "class_table": classes.build_class_table(run, _MAX_CLASSES),
        "confusion_matrices": classes.build_confusion_matrices(run),
        "class_success_table": classes.build_class_success_table(run, _MAX_CLASSES),
        "misclassification_table": classes.build_misclassification_table(run, _MAX_CLASS_PAIRS),
    }


def write_report(run: Run) -> None:
    summary = get_summary(run)
    page = render_template(
        "report.html",
        run=run,
        summary=summary,
        is_targeted=get_protocol(run).targeted,
        model_name=text.format_model_name(run),
        unit=format_unit_name(run.unit),
        headline=verdict.format_headline(run),
        findings=verdict.collect_findings(run),
        curve=plot_run_curve(run),
        gallery=load_gallery(run),
        visibility=visibility,
        recommendations=advice.list_recommendations(run),
        accuracy_table=text.build_accuracy_table(run),
        metric_table=text.build_metric_table(run),
        **_build_class_sections(run) if run.is_classification else {},
        transfer_table=text.build_transfer_table(run.read_analysis_results("transfer")),
        detection_table=text.build_detection_table(run.read_analysis_results("detect")),
        preflight_sample=format_sample_size(summary["preflight"]["images"], summary["images"]),
        command=None if advice.uses_python_objects(run) else advice.format_rerun_command(run),
        config=yaml.safe_dump(run.config, sort_keys=False, allow_unicode=True),
    )
    write_text(run.directory / "report.html", page)
