"""Log a finished run to W&B. All attacks use the same keys, so their charts can be overlaid."""

from functools import partial
from typing import Any

import numpy as np

from sparsegan.evaluation.summary import get_protocol, get_summary
from sparsegan.evaluation.views import get_view_class
from sparsegan.reporting.classes import rank_classes
from sparsegan.reporting.curves import compute_success_curve
from sparsegan.reporting.text import format_metric_name
from sparsegan.reporting.wandb_internals import build_table
from sparsegan.runs.gallery import load_gallery
from sparsegan.runs.run import Run
from sparsegan.runs.settings import parse_settings
from sparsegan.runs.tracking import SafeWandbLogger
from sparsegan.utils.weights import find_weights

MAX_TABLE_ROWS = 10_000  # W&B truncates longer tables
_MAX_SUMMARY_CLASSES = 50  # the table `tables/per_class` has them all
_MAX_CURVE_POINTS = 500


def publish_run(run: Run, logger: SafeWandbLogger) -> None:
    summary = _build_summary(run)
    logger.add_summary(summary)  # first, since it needs no server request
    logger.call_safely(partial(_log_accuracy_chart, run, logger.is_external_run))
    logger.call_safely(partial(_log_success_curve, run, logger.is_external_run))
    if run.is_classification:
        logger.log_safely(partial(_build_class_tables, run), commit=False)
    else:
        logger.call_safely(partial(_log_task_metric_chart, run, logger.is_external_run))
    for start in range(0, len(run.results), MAX_TABLE_ROWS):  # each table has its own timeout
        logger.log_safely(partial(_build_results_table, run, start), commit=False)
    logger.log_safely(partial(_build_media, run, logger.settings.images), commit=True)
    logger.call_safely(partial(_link_generator_artifact, run))
    logger.close(summary)


def publish_analysis_results(run: Run) -> None:
    """Add the results of `transfer` and `detect` to the run's W&B summary."""
    settings = parse_settings(run.config).wandb
    logger = SafeWandbLogger(settings, run.directory, run.manifest["id"], "attack")
    logger.log_hyperparams(run.config)
    summary = _build_summary(run)
    for result in run.read_analysis_results("transfer"):
        suffix = f" through {result['through']}" if result.get("through") else ""
        summary[f"transfer/{result['model']}{suffix}"] = result["fooling_rate"]
    for result in run.read_analysis_results("detect"):
        summary[f"detect/{result['detector']}"] = result["accuracy"]
    if strongest := run.strongest_detection:
        summary["detect/strongest"] = strongest["accuracy"]
    logger.close(summary)


def _build_summary(run: Run) -> dict[str, Any]:
    """Return robust accuracy under Lightning's log keys, followed by summary.json.

    `per_class` is truncated to the least accurate classes, and the confusion matrix is omitted.
    """
    summary, name, entries = get_summary(run), get_protocol(run).metric_name, {}
    for size, value in summary[f"{name}_at"].items():
        low, high = summary[f"{name}_interval_at"][size] or (None, None)
        entries[f"{name}_at/{size}"] = value
        entries |= {f"{name}_low/{size}": low, f"{name}_high/{size}": high}
    if task_metric := get_view_class(run.task).metric_name:
        entries |= {f"{task_metric}_at/{k}": x for k, x in summary[f"{task_metric}_at"].items()}
    entries |= {key: value for key, value in summary.items() if key != "confusion_matrix"}
    return entries | {"per_class": dict(list(rank_classes(run).items())[:_MAX_SUMMARY_CLASSES])}


def _get_unit_key(run: Run) -> str:
    return run.unit.replace(":", "_")


def _log_accuracy_chart(run: Run, is_external_run: bool, wandb_run: Any) -> None:
    """Log to the section `accuracy`, which is first in W&B's alphabetical order."""
    import wandb

    summary, protocol, unit = get_summary(run), get_protocol(run), _get_unit_key(run)
    accuracies = list(summary[f"{protocol.metric_name}_at"].values())
    if not accuracies or None in accuracies:
        return
    intervals = summary[f"{protocol.metric_name}_interval_at"].values()
    lines = [accuracies, *map(list, zip(*intervals, strict=True))]
    title = format_metric_name(protocol.targeted)
    names = [title.lower(), "95% lower bound", "95% upper bound"]
    chart = wandb.plot.line_series(list(protocol.reported_sizes), lines, names, title, unit)
    wandb_run.log({f"accuracy/{unit}": chart}, commit=not is_external_run)


def _log_task_metric_chart(run: Run, is_external_run: bool, wandb_run: Any) -> None:
    import wandb

    view, unit = get_view_class(run.task), _get_unit_key(run)
    values = run.summary.get(f"{view.metric_name}_at", {})
    if points := [[int(size), value] for size, value in values.items() if value is not None]:
        table = wandb.Table([unit, view.metric_title], points)
        chart = wandb.plot.line(table, unit, view.metric_title, title=view.metric_title)
        wandb_run.log({f"accuracy/{view.metric_name}": chart}, commit=not is_external_run)


def _log_success_curve(run: Run, is_external_run: bool, wandb_run: Any) -> None:
    import wandb

    sizes, rates = compute_success_curve(run.results)
    indices = np.linspace(0, len(sizes) - 1, min(len(sizes), _MAX_CURVE_POINTS)).round().astype(int)
    points, unit = [[sizes[i], rates[i]] for i in indices], _get_unit_key(run)
    if is_external_run:  # one chart, which does not advance the caller's step counter
        chart = wandb.plot.line(wandb.Table([unit, "success"], points), unit, "success")
        wandb_run.log({"curve/success": chart}, commit=False)
        return
    wandb_run.define_metric("curve/success", step_metric=f"curve/{unit}")
    for size, rate in points:
        wandb_run.log({f"curve/{unit}": size, "curve/success": rate})


def _build_class_tables(run: Run) -> dict[str, Any]:
    protocol = get_protocol(run)
    key, columns = f"{protocol.metric_name}_at", ["label", "images", "errors", "clean_accuracy"]
    accuracy_header = ["class", *columns, *(f"{key}/{size}" for size in protocol.reported_sizes)]
    accuracy_rows = [
        [name, *(metrics[column] for column in columns), *metrics[key].values()]
        for name, metrics in rank_classes(run).items()
    ]
    confusion_header = ["stage", "label", "prediction", "images"]
    confusion_rows = [
        [stage, label, prediction, count]
        for stage, matrix in get_summary(run)["confusion_matrix"].items()
        for label, row in matrix["counts"].items()
        for prediction, count in row.items()
    ]
    return {
        "tables/per_class": build_table(accuracy_header, accuracy_rows),
        "tables/confusion_matrix": build_table(confusion_header, confusion_rows),
    }


def _build_results_table(run: Run, start: int) -> dict[str, Any]:
    """Return the table of up to `MAX_TABLE_ROWS` records from row `start`, by its key."""
    shard = run.results[start : start + MAX_TABLE_ROWS].drop(columns=["index", "checksum"])
    rows = shard.astype(object).where(shard.notna(), None).to_numpy().tolist()
    key = f"results_{start // MAX_TABLE_ROWS + 1}" if start else "results"
    return {key: build_table(list(shard), rows)}


def _build_media(run: Run, include_images: bool) -> dict[str, Any]:
    """Return the histogram of perturbation sizes, and the gallery if `include_images` is set."""
    import wandb

    unit, media = _get_unit_key(run), dict[str, Any]()
    if len(sizes := run.results["size"].dropna().to_numpy(int)):
        media[unit] = wandb.Histogram(sizes, num_bins=int(min(np.ptp(sizes) + 1, 64)))
    if include_images and (examples := load_gallery(run)):
        columns: list[Any] = ["id", "clean_prediction", "prediction", unit]
        columns += ["original", "adversarial", "perturbation", *examples[0].maps]
        rows = [
            [example.id, example.original_caption, example.adversarial_caption, example.size[0]]
            + [wandb.Image(panel) for _, panel in example.render_panels()]
            for example in examples
        ]
        media["examples"] = wandb.Table(columns, rows)
    return media


def _link_generator_artifact(run: Run, wandb_run: Any) -> None:
    """Link the run to its distortion map's artifact, which W&B identifies by content hash."""
    import wandb

    if run.distortion and run.distortion != "sigma" and not wandb_run.offline:
        artifact = wandb.Artifact("generator", "model")
        artifact.add_file(str(find_weights(run.distortion, "generator")), "generator.safetensors")
        wandb_run.use_artifact(artifact)
