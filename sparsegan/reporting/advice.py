"""Recommended follow-up commands for a finished run."""

import json
import math
import shlex
from collections.abc import Iterator
from dataclasses import asdict

from sparsegan.config import ModelOptions
from sparsegan.distortion.visibility import SALIENT_THRESHOLD
from sparsegan.evaluation.convergence import format_rerun_options, format_size
from sparsegan.evaluation.summary import get_protocol, get_summary
from sparsegan.reporting.verdict import has_attack_results
from sparsegan.runs.run import Run
from sparsegan.runs.run_directory import CONFIG_FILE
from sparsegan.runs.settings import PYTHON_OBJECT

type Recommendation = tuple[str, list[str]]  # a description and its shell commands

_RECOMMENDED_IMAGE_COUNT = 400  # gives 95% intervals of at most ±5 percentage points


def uses_python_objects(run: Run) -> bool:
    """Return whether the run has an input that no command line can specify."""
    return PYTHON_OBJECT in (run.config.get(name) for name in ("model", "data", "transform"))


def format_rerun_command(run: Run, *arguments: object) -> str:
    return _format_command("attack", "--config", run.directory / CONFIG_FILE, *arguments)


def _format_command(*arguments: object) -> str:
    return shlex.join(["sparsegan", *map(str, arguments)])


def list_recommendations(run: Run) -> list[Recommendation]:
    if not has_attack_results(run):
        return []
    recommendations = list(_iter_evaluation_recommendations(run))
    if run.distortion:  # its sizes overstate robustness, so they cannot set --pixels or a gate
        recommendations.append(("To measure robustness, attack without a distortion map.", []))
    else:
        recommendations += filter(None, (_recommend_hardening(run), _recommend_gate(run)))
    if uses_python_objects(run):
        return [(description, []) for description, _ in recommendations]
    return recommendations


def _iter_evaluation_recommendations(run: Run) -> Iterator[Recommendation]:
    summary, options = get_summary(run), run.config["attack"]["init_args"]
    if run.config["limit"] == summary["images"] < _RECOMMENDED_IMAGE_COUNT:
        command = format_rerun_command(run, "--limit", _RECOMMENDED_IMAGE_COUNT)
        yield "Evaluate more images to narrow the confidence intervals.", [command]
    if summary["converged"] is False and run.tested_sizes and not run.distortion:
        results = [*summary["convergence_at"].values(), summary["convergence"]]
        longest_search = max(results, key=lambda result: result["median_passes"] or 0)
        command = format_rerun_command(run, *format_rerun_options(longest_search).split())
        yield "The search has not converged. Rerun it with a larger pass budget.", [command]
    elif summary["attack"] != "Audit" and get_protocol(run).reported_sizes and not run.distortion:
        budget = max(2000, options.get("budget") or 0)
        command = format_rerun_command(run, "--attack", "Audit", "--attack.budget", budget)
        yield "Confirm these metrics with the strongest attack.", [command]
    if summary["fooled"] and run.is_classification:
        command = _format_command("transfer", run.directory, "--through", "jpeg:90", "resize:0.5")
        yield "Measure the fooling rate after JPEG compression and resizing.", [command]
    is_salient = (summary["median_visibility"] or 0) >= SALIENT_THRESHOLD
    if is_salient and "distortion" in options and not run.distortion:
        distortion = "cifar10" if max(summary["preflight"]["input_shape"]) <= 32 else "natural"
        arguments = ["--attack.distortion", distortion, "--attack.hidden", "true"]
        arguments += ["--at", "null", "--attack.at", "null"]
        arguments += ["--require", "null"] if run.config["require"] else []
        command = format_rerun_command(run, *arguments)
        yield "Measure the size of imperceptible perturbations.", [command]


def _recommend_hardening(run: Run) -> Recommendation | None:
    """Hardening needs a torch classifier with gradients, and sizes in pixels."""
    summary, spec, sizes = get_summary(run), run.config["model"], run.reported_sizes
    if summary["preflight"]["gradients"] == "unavailable" or spec.endswith((".onnx", ".pt2")):
        return None
    if not (summary["fooled"] and sizes and run.unit == "pixels" and run.is_classification):
        return None
    pixels = next((k for k in sizes if k >= 2 * (summary["median_size"] or math.inf)), sizes[-1])
    arguments = ["--model", spec]
    for name, default in (asdict(ModelOptions()) | {"classes": None, "label_offset": None}).items():
        if (value := run.config.get(name, default)) != default:
            arguments += [f"--{name}", value if isinstance(value, str) else json.dumps(value)]
    hardened_directory, rerun_directory = f"{run.directory}-hardened", f"{run.directory}-after"
    arguments += ["--data", "TRAINING_DATA", "--pixels", str(pixels), "--out", hardened_directory]
    weights = ["--weights", hardened_directory]
    weights += ["--weights_key", "null"] if run.config["weights_key"] else []
    return "Harden the model on its training data, and compare it with this run.", [
        _format_command("harden", *arguments),
        format_rerun_command(run, *weights, "--out", rerun_directory),
        _format_command("compare", run.directory, rerun_directory),
    ]


def _recommend_gate(run: Run) -> Recommendation | None:
    """Gate on the largest converged size whose robust accuracy is significantly above 5%."""
    summary = get_summary(run)
    for size, interval in reversed(summary["robust_accuracy_interval_at"].items()):
        is_reliable = summary["convergence_at"][size]["converged"] and not summary["errors"]
        if is_reliable and interval and interval[0] > 0.05:
            requirement = f"robust_accuracy_at.{size}>={math.floor(100 * interval[0]) / 100}"
            description = f"Fail CI if robust accuracy at {format_size(int(size), run.unit)} drops."
            return description, [format_rerun_command(run, "--require", requirement)]
    return None
