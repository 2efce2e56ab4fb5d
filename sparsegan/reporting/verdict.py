"""The headline and the findings of a run, as sentences."""

import pandas as pd
from scipy.stats import kruskal

from sparsegan.attacks.sizes import ANY_SIZE
from sparsegan.distortion.visibility import NOTICEABLE_THRESHOLD, SALIENT_THRESHOLD
from sparsegan.engine.problem.units import format_unit_name
from sparsegan.evaluation.convergence import (
    format_failure_reason,
    format_rerun_options,
    format_size,
)
from sparsegan.evaluation.gates import format_outcome
from sparsegan.evaluation.paired import SIGNIFICANCE_LEVEL
from sparsegan.evaluation.summary import get_summary, has_evaluated_images
from sparsegan.reporting import text
from sparsegan.reporting.classes import compute_class_success, rank_attacked_images
from sparsegan.reporting.criteria import (
    explain_robust_accuracy,
    explain_task_metric,
    format_criterion_goal,
)
from sparsegan.runs.run import Run
from sparsegan.utils.formatting import format_count, format_list

_MIN_CLASS_IMAGES = 5
_MAX_NAMED_CLASSES = 3
_ERROR_BOUNDS_NOTE = (
    f"{text.ERROR_MARK} The lower bound counts every image that could not be evaluated as fooled, "
    "and the upper bound as robust. Success rates and medians count it as an attack failure."
)


def has_attack_results(run: Run) -> bool:
    return bool(get_summary(run)["attacked"]) and has_evaluated_images(run)


def format_headline(run: Run) -> str:
    """Return the perturbation size, the success rate and the count of unevaluated images."""
    summary = get_summary(run)
    images = format_count(summary["images"], "images")
    if summary["misclassified"] == summary["images"]:
        if not run.is_classification:
            return f"No image was attacked: the criterion is already met on {images}."
        return f"No image was attacked: the model is correct on 0 of {images}."
    if not has_attack_results(run):
        return "No image could be evaluated, so this run does not measure the model's robustness."
    headline = _format_attack_result(run)
    if summary["errors"]:
        headline += f" {summary['errors']:,} of {images} could not be evaluated."
    return headline


def _format_goal(run: Run) -> str:
    """Return the attack's objective as a verb phrase."""
    if not run.is_classification:
        return format_criterion_goal(run)
    if (target_rule := run.config["targets"]) is None:
        return "fool the model"
    targets = run.results["target"].dropna().unique()
    if len(targets) == 1:
        return f"reach the target class {run.get_class_name(int(targets[0]))}"
    return f"reach the target ({target_rule})"


def _format_attack_result(run: Run) -> str:
    summary, fixed_size = get_summary(run), text.get_fixed_size(run)
    attack, goal = summary["attack"], _format_goal(run)
    noun = "correctly classified images" if summary["labelled"] else "unlabelled images"
    images = format_count(summary["attacked"], noun if run.is_classification else "attacked images")
    if not summary["fooled"]:
        constraint = f" with {format_size(fixed_size, run.unit)}" if fixed_size else ""
        return f"{attack} did not {goal}{constraint} on any of {images}."
    if fixed_size:
        size = format_size(fixed_size, run.unit)
    elif summary["median_size"] is None:
        size = f"up to {format_size(int(run.results['size'].max()), run.unit)}"
    else:
        median = text.format_median_size(summary, text.get_min_tested_size(run))
        size = f"a median of {format_count(median, format_unit_name(run.unit))}"
    if run.is_imperceptible:
        size += " at low amplitude"
    success_rate = text.format_percent(summary["success_rate"])
    return f"{attack} perturbs {size} to {goal}, and succeeds on {success_rate} of {images}."


def collect_caveats(run: Run) -> dict[str, str]:
    """Return the findings that qualify the accuracies, and the gate results, by topic."""
    summary, caveats = get_summary(run), {}
    if has_attack_results(run):
        caveats = {
            "Robust accuracy": explain_robust_accuracy(run),
            "Task metric": explain_task_metric(run),
            "Tested sizes": format_tested_sizes(run),
            "Convergence": _format_convergence_failure(run),
            "Not evaluated": _ERROR_BOUNDS_NOTE if summary["errors"] else "",
            "Zero recall": _format_zero_recall_classes(run),
        }
        if summary["converged"]:
            caveats["Convergence"] = (
                "The search has converged at every reported size. Another attack may be stronger."
            )
    caveats["Requirements"] = " ".join(map(format_outcome, summary["requirements"]))
    return {topic: sentence for topic, sentence in caveats.items() if sentence}


def collect_findings(run: Run) -> dict[str, str]:
    """Return the caveats, then the class, random baseline and visibility findings, by topic."""
    findings = collect_caveats(run)
    if has_attack_results(run):
        findings |= {
            "Vulnerable classes": _format_vulnerable_classes(run) if run.is_classification else "",
            "Random defects": _format_random_baseline(run),
            "Visibility": _format_visibility(run),
            "Detectability": text.format_detectability(run),
        }
    return {topic: sentence for topic, sentence in findings.items() if sentence}


def list_warnings(run: Run) -> list[str]:
    """Return the run's convergence failure, if any, and its stored warnings."""
    return list(filter(None, [_format_convergence_failure(run), *get_summary(run)["warnings"]]))


def format_tested_sizes(run: Run) -> str:
    min_size = text.get_min_tested_size(run)
    size = format_size(min_size, run.unit)
    if text.get_fixed_size(run):
        return f"The attack tests only {size}."
    return f"The attack stops at {size}, so its sizes are upper bounds." if min_size > 1 else ""


def _format_convergence_failure(run: Run) -> str:
    """Return which accuracies have not converged and why, or "" if all have."""
    summary = get_summary(run)
    if summary["converged"] is not False:
        return ""
    failures = {int(k): x for k, x in summary["convergence_at"].items() if not x["converged"]}
    failures = failures or {ANY_SIZE[-1]: summary["convergence"]}
    size, result = next(iter(failures.items()))
    scope = f"{format_size(size, run.unit)}:"
    if len(failures) > 1:
        sizes = format_count(format_list(failures), format_unit_name(run.unit))
        scope = f"{sizes}. At {format_size(size, run.unit)},"
    return (
        f"The search has not converged at {scope} {format_failure_reason(result)}. "
        f"The result may overstate robustness; rerun with {format_rerun_options(result)}."
    )


def format_class_names(names: list[str]) -> str:
    """Return "class a", or "classes a, b, c and 2 more"."""
    noun = "classes" if len(names) > 1 else "class"
    if len(names) > _MAX_NAMED_CLASSES:
        names = [*names[:_MAX_NAMED_CLASSES], f"{len(names) - _MAX_NAMED_CLASSES} more"]
    return f"{noun} {format_list(names)}"


def _format_zero_recall_classes(run: Run) -> str:
    """Name the classes without a correct prediction, which the class ranking omits."""
    groups = (run.results["status"] == "misclassified").groupby(run.results["label"])
    labels = groups.size().index[groups.all() & (groups.size() >= _MIN_CLASS_IMAGES)]
    if labels.empty:
        return ""
    classes = format_class_names([run.get_class_name(label) for label in labels])
    return f"The model misclassifies every clean image of {classes}."


def _format_vulnerable_classes(run: Run) -> str:
    """Rank the classes by perturbation size, and test their differences with Kruskal-Wallis."""
    labels = compute_class_success(run).query(f"count >= {_MIN_CLASS_IMAGES}").index
    if len(labels) < 2:
        return f"Ranking needs two classes with at least {_MIN_CLASS_IMAGES} attacked images each."
    groups = rank_attacked_images(run).groupby("label")["rank"]
    ranks = [groups.get_group(label) for label in labels]
    if pd.concat(ranks).nunique() == 1:
        return "The classes are equally vulnerable."
    names = [run.get_class_name(label) for label in labels]
    most_vulnerable = format_class_names(names[: min(_MAX_NAMED_CLASSES, len(names) // 2)])
    finding = f"Most vulnerable: {most_vulnerable}. Least vulnerable: class {names[-1]}."
    if kruskal(*ranks).pvalue >= SIGNIFICANCE_LEVEL:
        finding += " The differences are not statistically significant."
    return finding


def _format_random_baseline(run: Run) -> str:
    """Compare with random perturbations at the first size where the attack's success is 50%."""
    if not (baseline := get_summary(run)["random_defects"]):
        return ""
    attack_rates = baseline["attack"]["success_within"]
    size = next((k for k, rate in attack_rates.items() if rate >= 0.5), list(attack_rates)[-1])
    return (
        f"Random perturbations of {format_size(int(size), run.unit)} (eps {run.eps}) "
        f"{_format_goal(run)} on {text.format_percent(baseline['success_within'][size])} of "
        f"{format_count(baseline['images'], 'images')}, against "
        f"{text.format_percent(attack_rates[size])} for {run.summary['attack']} at that size."
    )


def _format_visibility(run: Run) -> str:
    if (values := run.results["visibility"].dropna()).empty:
        return ""
    median = get_summary(run)["median_visibility"]
    low, high = NOTICEABLE_THRESHOLD, SALIENT_THRESHOLD
    grade = "Low" if median < low else "Moderate" if median < high else "High"
    return (
        f"{grade}: the typical perturbation has a peak FLIP error of {median:.2f}. Of "
        f"{format_count(len(values), 'perturbations')}, {(values >= high).sum():,} are at {high} "
        f"or more (high), and {(values < low).sum():,} below {low} (low)."
    )
