"""Number formatting, and the tables that the terminal and the HTML pages have in common."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from sparsegan.attacks.sizes import ANY_SIZE
from sparsegan.engine.problem.units import format_unit_name
from sparsegan.evaluation.convergence import format_size
from sparsegan.evaluation.outcomes import Outcomes
from sparsegan.evaluation.statistics import compute_rate, compute_wilson_interval
from sparsegan.evaluation.summary import (
    compute_accuracy_bounds,
    get_protocol,
    get_summary,
    get_upgraded_results,
)
from sparsegan.evaluation.views import get_view_class
from sparsegan.runs.run import Run
from sparsegan.runs.schema import Status
from sparsegan.utils.formatting import format_count

type Summary = Mapping[str, Any]  # the contents of a summary.json
type Table = tuple[list[str], list[list[str]]]  # the header and the rows

ERROR_MARK = "\N{DAGGER}"  # follows a metric if some images could not be evaluated
UNTESTED_MARK = "-"
_SUCCESS_SIZES = (1, 3, 10, 100)


class BoldCell(str):
    """A table cell that is rendered in bold."""


def format_percent(value: float | None, interval: Sequence[float] | None = None) -> str:
    """Format a fraction, with enough digits that it never rounds to 0% or 100%."""
    if value is None:
        return "n/a"
    digits = 1 if value in (0, 1) else max(1, int(-math.log10(min(value, 1 - value))) - 1)
    suffix = f" ({interval[0]:.1%} to {interval[1]:.1%})" if interval else ""
    return f"{value:.{digits}%}{suffix}"


def format_percentage_points(difference: float | None, interval: Sequence[float] | None) -> str:
    if difference is None or interval is None:
        return "n/a"
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * x for x in (difference, *interval)))


def format_number(value: float | None, digits: int = 2, missing: str = "n/a") -> str:
    return missing if value is None else f"{round(value, digits):,.10g}"


def format_eps(run: Run) -> str:
    if not run.is_imperceptible:
        return str(run.eps)
    return f"by map, up to {run.eps}" if run.eps < 255 else "by map"


def format_model_name(run: Run) -> str:
    return " ".join(filter(None, (run.config["model"], run.config["weights"])))


def format_metric_name(is_targeted: bool, untargeted_name: str = "Robust accuracy") -> str:
    return "Target resistance" if is_targeted else untargeted_name


def format_size_label(size: int, unit: str) -> str:
    """Return the label of the accuracy at `size`, where 0 means clean accuracy."""
    return f"At {format_size(size, unit)}" if size else "Clean"


def format_error_footnote(subject: str, summary: Summary) -> str:
    images = format_count(summary["images"], "images")
    return f"{ERROR_MARK} {subject} could not evaluate {summary['errors']:,} of {images}."


def mark_errors(cell: str, summary: Summary) -> str:
    return cell + ERROR_MARK if summary["errors"] else cell


def get_fixed_size(run: Run) -> int | None:
    """Return the perturbation size of a fixed-size attack, else None."""
    return run.tested_sizes[0] if len(run.tested_sizes) == 1 else None


def get_min_tested_size(run: Run) -> int:
    """Return the size at which the attack stops minimizing."""
    return run.tested_sizes[0] if run.tested_sizes else 1


def format_median_size(summary: Summary, min_tested_size: int = 1) -> str:
    """Format `median_size`, which is only an upper bound up to `min_tested_size`."""
    if (size := summary["median_size"]) is None:
        return "∞" if summary["attacked"] else "n/a"
    return f"at most {format_number(size)}" if 1 < size <= min_tested_size else format_number(size)


def _format_bounds(bounds: Sequence[float] | None) -> str:
    return " to ".join(map(format_percent, bounds)) + ERROR_MARK if bounds else "n/a"


def format_accuracy(outcomes: Outcomes, size: int, with_interval: bool = True) -> str:
    """Format the robust accuracy at `size`, or its bounds if some images were not evaluated."""
    if (outcomes.status == Status.error).any():
        return _format_bounds(compute_accuracy_bounds(outcomes, [size])[str(size)])
    counts = int((outcomes.min_adversarial_size > size).sum()), int(outcomes.is_evaluated.sum())
    interval = compute_wilson_interval(*counts) if with_interval else None
    return format_percent(compute_rate(*counts), interval)


def _format_clean_accuracy(outcomes: Outcomes) -> str:
    """Format the clean accuracy, or its bounds if some images have no prediction."""
    correct_count, image_count = int(outcomes.correct.nansum()), len(outcomes.correct)
    accuracy = correct_count / image_count
    if missing_count := int(outcomes.correct.isnan().sum()):
        return _format_bounds([accuracy, (correct_count + missing_count) / image_count])
    return format_percent(accuracy, compute_wilson_interval(correct_count, image_count))


def build_accuracy_table(run: Run) -> Table:
    """Return clean accuracy, and robust accuracy and its convergence at each reported size."""
    summary, protocol = get_summary(run), get_protocol(run)
    outcomes = Outcomes.of_table(get_upgraded_results(run))
    convergence = {int(size): result for size, result in summary["convergence_at"].items()}
    if not convergence and summary[protocol.metric_name] is not None:
        convergence = {ANY_SIZE[-1]: summary["convergence"]}
    rows = []
    if summary["clean_accuracy"] is not None:
        rows.append(["Clean", _format_clean_accuracy(outcomes), ""])
    for size, result in convergence.items():
        cells = [format_size_label(size, run.unit), format_accuracy(outcomes, size)]
        rows.append([*cells, "yes" if result["converged"] else "NO"])
    title = "Accuracy" if summary["labelled"] else "Unchanged predictions"
    title = title if run.is_classification else "Robust accuracy"
    scope = f"On {format_count(int((outcomes.status <= Status.error).sum()), 'images')}"
    if not summary["errors"]:
        scope += " (95% interval)"
    header = [format_metric_name(protocol.targeted, title), scope, "Converged"]
    column_count = 3 if convergence else 2
    header, rows = header[:column_count], [row[:column_count] for row in rows]
    if title := get_view_class(run.task).metric_title:
        header.insert(2, title)
        sizes = [0, *convergence][-len(rows) :] if rows else []
        for row, size in zip(rows, sizes, strict=True):
            row.insert(2, format_task_metric(run, size))
    return header, rows


def get_task_metric(run: Run, size: int) -> float | None:
    """Return the run's mAP or mIoU at `size`, where 0 means clean, or None if it has none."""
    name, summary = get_view_class(run.task).metric_name, run.summary
    return summary.get(f"{name}_at", {}).get(str(size)) if size else summary.get(f"clean_{name}")


def format_task_metric(run: Run, size: int) -> str:
    value = get_task_metric(run, size)
    return UNTESTED_MARK if value is None else mark_errors(f"{value:.3f}", run.summary)


def build_key_metric_table(run: Run) -> Table:
    """Return the success rate, the median perturbation size and the median visibility."""
    summary, min_size = get_summary(run), get_min_tested_size(run)
    rows = [["Success rate", format_percent(summary["success_rate"], summary["success_interval"])]]
    if not get_fixed_size(run):
        median = format_median_size(summary, min_size)
        if summary["median_interval"] and min_size == 1:
            low, high = (format_number(x, missing="∞") for x in summary["median_interval"])
            median += f" ({low} to {high})"
        rows.append([f"Median {format_unit_name(run.unit)}", median])
    rows.append(["Median visibility (0-1)", format_number(summary["median_visibility"])])
    return ["Metric", "Value (95% interval)"], rows


def build_metric_table(run: Run) -> Table:
    """Return the key metrics, followed by the distortion, classification and cost metrics."""
    summary, unit = get_summary(run), format_unit_name(run.unit)

    def join_values(*keys: str, digits: int = 2) -> str:
        return " / ".join(format_number(summary[key], digits) for key in keys)

    header, rows = build_key_metric_table(run)
    if not run.is_imperceptible:
        outcomes = Outcomes.of_table(get_upgraded_results(run))
        accuracy = format_accuracy(outcomes, ANY_SIZE[-1], with_interval=False)
        name = format_metric_name(get_protocol(run).targeted)
        rows.append([f"{name} after the attack", accuracy])
    sizes = [str(size) for size in _SUCCESS_SIZES if size in run.tested_sizes]
    if sizes and not get_fixed_size(run):
        rates = " / ".join(format_percent(summary["success_within"][size]) for size in sizes)
        rows.append([f"Success rate within {' / '.join(sizes)} {unit}", rates])
    mean_keys = {unit: "mean_size", "pixels": "mean_pixels", "values": "mean_values"}
    rows += [
        ["Images / attacked / errors", join_values("images", "attacked", "errors")],
        [f"Mean {' / '.join(mean_keys)}", join_values(*mean_keys.values())],
        ["Mean L2 (0-1) / Linf (0-255)", join_values("mean_l2", "mean_linf")],
        ["Mean PSNR (dB)", join_values("mean_psnr", digits=1)],
        ["Mean SSIM", join_values("mean_ssim", digits=4)],
    ]
    for stage in ("before", "after") if run.is_classification else ():
        scores = join_values(f"precision_{stage}", f"recall_{stage}", f"f1_{stage}", digits=3)
        rows.append([f"Precision / recall / F1 {stage} the attack", scores])
    passes = join_values("mean_forwards", "mean_backwards", digits=1)
    rows.append(["Forward / backward passes per attacked image", passes])
    rows.append(["Seconds per image", format_number(summary["seconds"] / summary["images"], 4)])
    return header, rows


def format_significance(row: Mapping[str, Any]) -> str:
    """Return the outcome of the test in one row of `compute_paired_accuracy`."""
    if not row["significant"]:
        return "not significant"
    return "better" if row["change"] > 0 else "worse"


def build_paired_accuracy_table(rows: Sequence[Mapping[str, Any]], unit: str) -> Table:
    """Tabulate the rows of `compute_paired_accuracy`."""
    return ["Accuracy", "Before", "After", "Difference (points)", "p", "Verdict"], [
        [
            format_size_label(row["size"], unit),
            format_percent(row["before"]),
            format_percent(row["after"]),
            format_percentage_points(row["change"], row["interval"]),
            f"{row['corrected_p']:.2g}" if row["corrected_p"] >= 0.001 else "<0.001",
            format_significance(row),
        ]
        for row in rows
    ]


def build_transfer_table(results: Sequence[Mapping[str, Any]]) -> Table:
    rows = []
    for result in results:
        model = " ".join(filter(None, (result["model"], result["options"].get("weights"))))
        rows.append(
            [
                f"{model} (resized)" if result["resized"] else model,
                result.get("through") or "",
                format_percent(result["fooling_rate"], result["interval"]),
                f"{result['fooled']:,} of {result['correct']:,}",
                f"{result['correct']:,} of {result['images']:,}",
                format_percent(result["target_rate"]),
            ]
        )
    header = ["Model", "Preprocessing", "Fooling rate (95% interval)", "Fooled"]
    return [*header, "Correct originals", "Targeted success"], rows


def build_detection_table(results: Sequence[Mapping[str, Any]]) -> Table:
    return ["Detector", "Accuracy (95% interval; chance is 50%)", "Training / test pairs"], [
        [
            result["detector"],
            format_percent(result["accuracy"], result["interval"]),
            f"{result['training_pairs']:,} / {result['test_pairs']:,}",
        ]
        for result in results
    ]


def format_detectability(run: Run) -> str:
    """Return a sentence on the most accurate detector, or "" if `detect` has not run."""
    if not (result := run.strongest_detection):
        return ""
    accuracy = format_percent(result["accuracy"], result["interval"])
    significance = "significantly" if result["interval"][0] > 0.5 else "not significantly"
    return (
        f"The strongest detector, {result['detector']}, has a test accuracy of {accuracy}, "
        f"which is {significance} above chance."
    )
