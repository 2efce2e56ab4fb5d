"""`compare --fail_on_fall`: pass only if every later run is shown not to be less accurate."""

from collections.abc import Iterator, Sequence

import numpy as np

from sparsegan.evaluation.convergence import (
    compute_convergence,
    format_failure_reason,
    format_rerun_options,
    format_size,
)
from sparsegan.evaluation.paired import get_min_discordant_pairs
from sparsegan.evaluation.summary import get_protocol, get_summary, read_search_records
from sparsegan.reporting import model_pairs
from sparsegan.runs import identity
from sparsegan.runs.run import Run
from sparsegan.utils.errors import ConfigError
from sparsegan.utils.formatting import format_count, format_list

# Attacks that use their full budget and are not affected by gradient masking.
_RELIABLE_ATTACKS = ("GreedySwap", "Audit", "SparseRS")
_MIN_DETECTABLE_DROP = 0.5  # a drop to 0 from this accuracy or more must be significant


def list_regressions(runs: dict[str, Run], at: Sequence[int] = ()) -> list[str]:
    """Test each later run against the first, and return a sentence for each failure.

    Args:
        runs: By name, with the baseline first.
        at: The sizes to test; by default those that the two runs report.

    Raises:
        ConfigError: If a run cannot be tested against the baseline at those sizes.
    """
    baseline_name, *names = runs
    if not names:
        raise ConfigError(
            "--fail_on_fall expected a baseline and at least one later run, got 1 run."
        )
    for name in names:
        if cause := _find_incompatibility(runs[baseline_name], runs[name], at):
            raise ConfigError(f"Cannot test {name} against {baseline_name}: {cause}.")
    return [failure for name in names for failure in _iter_failures(runs, baseline_name, name, at)]


def _find_incompatibility(baseline: Run, run: Run, at: Sequence[int]) -> str | None:
    protocols = get_protocol(baseline), get_protocol(run)
    if any(protocol.targeted for protocol in protocols):
        return "a targeted attack does not measure robust accuracy. Run without --targets"
    if any(protocol.has_distortion_map for protocol in protocols):
        return "a distortion map overstates robustness. Run without --attack.distortion"
    if differences := model_pairs.format_attack_differences(baseline, run):
        return differences
    shared_indices, _ = identity.find_shared_rows(baseline, run)
    if not len(shared_indices):
        return (
            "they share no image once training images are excluded. Repeat both attacks without "
            "--limit, or on other --data"
        )
    if not identity.are_runs_comparable(baseline, run):
        names = [x for x in identity.list_run_differences(baseline, run) if x != "model"]
        return f"their {format_list(names)} must be the same"
    if untested := [size for size in at if any(size not in x.tested_sizes for x in protocols)]:
        sizes = format_list(format_size(size, run.unit) for size in untested)
        option = ",".join(map(str, at))
        return f"the runs did not test {sizes}. Repeat both attacks with --at {option}"
    return None


def _iter_failures(
    runs: dict[str, Run], baseline_name: str, name: str, at: Sequence[int]
) -> Iterator[str]:
    baseline, run = runs[baseline_name], runs[name]
    sizes = model_pairs.select_sizes(baseline, run, at)
    pair = model_pairs.build_model_pair(runs, baseline_name, name, sizes, worst_case=True)
    if collapse := pair.format_collapsed_classes():
        yield collapse
    if drops := pair.format_significant_changes(-1):
        yield f"{name} is less accurate than {baseline_name} {drops}."
        if error_count := get_summary(run)["errors"]:
            images = format_count(error_count, "images")
            yield f"{name} could not be evaluated on {images}. Such images count against it."
        return
    baseline_sizes, _ = model_pairs.align_sizes(baseline, run, worst_case=True)
    image_count, min_count = (~np.isnan(baseline_sizes)).sum(), get_min_discordant_pairs(len(sizes))
    for size in (0, *sizes):
        count = int((baseline_sizes > size).sum())
        if count < min_count and (size == 0 or count >= _MIN_DETECTABLE_DROP * image_count):
            condition = f"at {format_size(size, run.unit)}" if size else "before the attack"
            yield (
                f"Too few images to detect a regression in {name}: {baseline_name} is correct on "
                f"{format_count(count, 'images')} {condition}, and a significant drop needs "
                f"{min_count}. Repeat both attacks on more images."
            )
            break
    protocol = get_protocol(run)
    results = compute_convergence(read_search_records(run), sizes, protocol.attack_name)
    for size, result in zip(sizes, results.values(), strict=True):
        if not result["converged"]:
            yield (
                f"The robust accuracy of {name} at {format_size(size, run.unit)} has not "
                f"converged: {format_failure_reason(result)}. Repeat both attacks with "
                f"{format_rerun_options(result)}."
            )
            return
    is_reliable = protocol.attack_name in _RELIABLE_ATTACKS and not protocol.is_restricted
    if not is_reliable and any(result["survivors"] for result in results.values()):
        yield (
            f"{protocol.attack_name} with these options can overstate the robust accuracy of "
            f"{name}. Repeat both attacks with --attack Audit, and without kappa or grey."
        )
