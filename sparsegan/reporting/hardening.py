"""The tables and the report.html of a hardening run."""

from pathlib import Path

from sparsegan.evaluation.convergence import format_size
from sparsegan.reporting import text
from sparsegan.reporting.classes import MAX_TABLE_CLASSES
from sparsegan.reporting.pages import render_template
from sparsegan.runs.run_directory import CONFIG_FILE
from sparsegan.utils.files import read_text, write_text

_MAX_CONFUSION_PAIRS = 30


def _get_reported_size(summary: text.Summary) -> int:
    """Return the size that the model was hardened for if it was tested, else the largest one."""
    sizes = [row["size"] for row in summary["before_and_after"]]
    return summary["pixels"] if summary["pixels"] in sizes else max(sizes)


def build_class_table(summary: text.Summary, max_rows: int | None = None) -> text.Table:
    """Return clean and robust accuracy by class, the largest drop in clean accuracy first."""
    size = _get_reported_size(summary)
    classes = sorted(
        summary["per_class"].items(),
        key=lambda item: item[1]["after"]["clean_accuracy"] - item[1]["before"]["clean_accuracy"],
    )
    stages, rows = ("before", "after"), []
    for name, metrics in classes[:max_rows]:
        accuracies = [metrics[stage]["clean_accuracy"] for stage in stages]
        accuracies += [metrics[stage]["robust_accuracy_at"][str(size)] for stage in stages]
        rows.append([name, f"{metrics['images']:,}", *map(text.format_percent, accuracies)])
    labels = "Clean", text.format_size_label(size, summary["unit"])
    return ["Class", "Images", *(f"{label}, {stage}" for label in labels for stage in stages)], rows


def _build_confusion_table(counts: dict[str, dict[str, int]]) -> text.Table:
    """Return the confusion matrix, or for many classes its largest off-diagonal entries."""
    names = list(dict.fromkeys([*counts, *(name for row in counts.values() for name in row)]))
    if len(names) <= MAX_TABLE_CLASSES:
        rows = [[label, *(str(row.get(x, 0)) for x in names)] for label, row in counts.items()]
        return ["Label \\ prediction", *names], rows
    pairs = [(n, label, x) for label, row in counts.items() for x, n in row.items() if x != label]
    largest = sorted(pairs, reverse=True)[:_MAX_CONFUSION_PAIRS]
    return ["Label", "Prediction", "Images"], [[label, x, f"{n:,}"] for n, label, x in largest]


def _build_checkpoint_table(summary: text.Summary) -> text.Table:
    rows = []
    for check in summary["checks"]:
        outcome = f"Rejected: {check['rejection']}" if check["rejection"] else "Not selected"
        if check["step"] == summary["kept_step"]:
            outcome = "Selected"
        accuracies = check["balanced_accuracy"], check["balanced_robust_accuracy"]
        rows.append([f"{check['step']:,}", *map(text.format_percent, accuracies), outcome])
    size_label = text.format_size_label(summary["pixels"], summary["unit"])
    return ["Step", "Clean", size_label, "Outcome"], rows


def write_hardening_report(run_directory: Path, summary: text.Summary) -> None:
    size, paired_rows = _get_reported_size(summary), summary["before_and_after"]
    page = render_template(
        "hardening.html",
        summary=summary,
        size=format_size(size, summary["unit"]),
        clean=paired_rows[0],
        robust=next(row for row in paired_rows if row["size"] == size),
        accuracy_table=text.build_paired_accuracy_table(paired_rows, summary["unit"]),
        class_table=build_class_table(summary),
        confusion_tables={k: _build_confusion_table(x) for k, x in summary["confusion"].items()},
        checkpoint_table=_build_checkpoint_table(summary),
        config=read_text(run_directory / CONFIG_FILE),
    )
    write_text(run_directory / "report.html", page)
