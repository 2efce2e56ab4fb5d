"""Paired tests of two models under the same attack."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsegan.attacks.sizes import ANY_SIZE
from sparsegan.engine.problem.units import format_unit_name
from sparsegan.evaluation.outcomes import Outcomes
from sparsegan.evaluation.paired import compute_paired_accuracy, compute_paired_class_accuracy
from sparsegan.evaluation.summary import get_protocol, get_summary, get_upgraded_results
from sparsegan.reporting import text
from sparsegan.reporting.classes import MAX_TABLE_CLASSES, get_display_names
from sparsegan.reporting.verdict import format_class_names
from sparsegan.runs.identity import (
    are_runs_comparable,
    differ_by_exclusion,
    find_shared_rows,
    list_run_differences,
)
from sparsegan.runs.migrations import upgrade_attack_options
from sparsegan.runs.run import Run
from sparsegan.runs.run_directory import list_differences
from sparsegan.runs.schema import Status
from sparsegan.utils.formatting import format_count, format_list

_MIN_COLLAPSED_IMAGES = 3  # a class with fewer correct images often loses all of them by chance


class ModelPair(NamedTuple):
    before: str  # the run names
    after: str
    unit: str
    rows: list[dict[str, Any]]  # from `compute_paired_accuracy`
    class_rows: dict[str, list[dict[str, Any]]]  # the same for each class name
    targeted: bool

    def build_tables(self) -> dict[str, text.Table]:
        """Return the overall table and the per-class one, with the most significant drops first."""

        def get_sort_key(name: str) -> tuple[float, float]:
            drops = [(x["p"], x["change"]) for x in self.class_rows[name] if x["change"] < 0]
            return min(drops, default=(2, 0))

        def format_cell(row: dict[str, Any]) -> str:
            cell = f"{text.format_percent(row['before'])} to {text.format_percent(row['after'])}"
            return f"{cell} ({text.format_significance(row)})" if row["significant"] else cell

        header, rows = text.build_paired_accuracy_table(self.rows, self.unit)
        header[0] = text.format_metric_name(self.targeted, "Accuracy")
        images = format_count(self.rows[0]["images"], "images")
        tables = {f"From {self.before} to {self.after}, on the same {images}": (header, rows)}
        title = f"{header[0]} by class, from {self.before} to {self.after}"
        if len(self.class_rows) > MAX_TABLE_CLASSES:
            title += f": {MAX_TABLE_CLASSES} of {len(self.class_rows):,} classes, drops first"
        class_table: text.Table = ["Class", "Images", *(row[0] for row in rows)], []
        for name in sorted(self.class_rows, key=get_sort_key)[:MAX_TABLE_CLASSES]:
            tests = self.class_rows[name]
            class_table[1].append([name, f"{tests[0]['images']:,}", *map(format_cell, tests)])
        return tables | {title: class_table} if self.class_rows else tables

    def format_significant_changes(self, sign: int) -> str:
        """List the sizes and classes with a significant increase (`sign` 1) or decrease (-1)."""

        def is_significant(row: dict[str, Any]) -> bool:
            return bool(row["significant"] and sign * row["change"] > 0)

        sizes = [row["size"] for row in self.rows if is_significant(row)]
        special_sizes = {0: "on clean images", ANY_SIZE[-1]: "under attack"}
        clauses = [clause for size, clause in special_sizes.items() if size in sizes]
        if sizes := [size for size in sizes if size not in special_sizes]:
            clauses.append(f"at {format_count(format_list(sizes), format_unit_name(self.unit))}")
        if names := [name for name, x in self.class_rows.items() if any(map(is_significant, x))]:
            clauses.append(f"on {format_class_names(names)}")
        return " and ".join(clauses)

    def format_collapsed_classes(self) -> str:
        """Name the classes whose clean recall fell to 0 on too few images to be significant."""
        names = [
            name
            for name, (clean, *_) in self.class_rows.items()
            if clean["after"] == 0
            and round(clean["before"] * clean["images"]) >= _MIN_COLLAPSED_IMAGES
            and not clean["significant"]
        ]
        if not names:
            return ""
        return f"{self.after} misclassifies every clean image of {format_class_names(names)}."

    def format_verdict(self) -> str:
        quality = "resistant to the target" if self.targeted else "accurate"
        clauses = [
            f"{comparative} {quality} {scope}"
            for comparative, sign in (("more", 1), ("less", -1))
            if (scope := self.format_significant_changes(sign))
        ]
        verdict = f"{self.after} does not differ significantly from {self.before}."
        if clauses:
            verdict = f"Compared with {self.before}, {self.after} is {', and '.join(clauses)}."
        return f"{verdict} {self.format_collapsed_classes()}".rstrip()


def pair_models(runs: dict[str, Run], at: Sequence[int]) -> tuple[list[ModelPair], list[str]]:
    """Pair each run with the first earlier one that differs only in its model. Add notes."""
    pairs, notes = list[ModelPair](), list[str]()
    for index, (after, run) in enumerate(runs.items()):
        attack_differences = {
            name: format_attack_differences(runs[name], run)
            for name in list(runs)[:index]
            if list_run_differences(runs[name], run) and are_runs_comparable(runs[name], run)
        }
        if before := next((name for name, x in attack_differences.items() if not x), None):
            pair = build_model_pair(runs, before, after, select_sizes(runs[before], run, at))
            pairs += [pair] if pair.rows else []
            notes += _iter_pair_notes(runs, before, after)
        elif attack_differences:
            before, differences = next(iter(attack_differences.items()))
            notes.append(
                f"{after} is not tested against {before}: the attacks differ ({differences})."
            )
    return pairs, notes


def _iter_pair_notes(runs: dict[str, Run], before: str, after: str) -> Iterator[str]:
    first, second = runs[before], runs[after]
    if differ_by_exclusion(first, second):
        images = format_count(len(find_shared_rows(first, second)[0]), "images")
        yield (
            f"{after} is tested against {before} on the {images} in both runs, since training "
            "images are excluded. The other tables cover each run's own images."
        )
    if get_summary(second)["errors"]:
        yield f"Images that only {after} could not evaluate count against it in the paired test."
    if first.version != second.version:
        yield (
            f"{before} and {after} are from releases whose attacks search differently, which may "
            "confound the comparison. Repeat the older run."
        )


def format_attack_differences(first: Run, second: Run) -> str:
    """Return up to three differences between the attacks, ignoring the seed, or "" if none."""
    if first.summary["attack"] != second.summary["attack"]:
        return f"the attack was {first.summary['attack']}, now {second.summary['attack']}"
    old, new = (
        upgrade_attack_options(first.summary["attack"], x["attack"] | {"map": x["map"], "seed": 0})
        for x in (first.manifest["identity"], second.manifest["identity"])
    )
    return "; ".join(list_differences(old, new)[:3])


def list_reported_sizes(runs: Iterable[Run]) -> list[int]:
    return sorted({size for run in runs for size in get_protocol(run).reported_sizes})


def select_sizes(first: Run, second: Run, at: Sequence[int]) -> list[int]:
    """Return the sizes of `at`, or else the reported ones, that both runs tested.

    Without `at`, a dense attack is tested at any size.
    """
    if not (at or first.tested_sizes or first.is_imperceptible):
        return [ANY_SIZE[-1]]
    sizes = at or list_reported_sizes((first, second))
    return [k for k in sizes if all(k in get_protocol(x).accuracy_sizes for x in (first, second))]


def align_sizes(first: Run, second: Run, worst_case: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return `Outcomes.min_adversarial_size` of both runs, on their shared images.

    An error row of the second run counts against it, and one of the first is excluded. With
    `worst_case` that counts as robust instead, unless only the second model classifies the image.
    """
    old, new = (
        Outcomes.of_table(get_upgraded_results(run).iloc[indices])
        for run, indices in zip((first, second), find_shared_rows(first, second), strict=True)
    )
    before = old.min_adversarial_size.where(old.status != Status.misclassified, 0)
    after = new.min_adversarial_size.where(new.status != Status.misclassified, 0)
    old_errors, new_errors = old.status == Status.error, new.status == Status.error
    after = after.where(~new_errors, new.correct.nan_to_num())  # 0: no valid prediction
    if worst_case:
        before[old_errors & (new_errors | (old.correct == 1))] = np.inf
    return before.numpy(), after.numpy()


def build_model_pair(
    runs: dict[str, Run], before: str, after: str, sizes: Sequence[int], worst_case: bool = False
) -> ModelPair:
    """Test two named runs at `sizes`. Without labels there is no clean accuracy."""
    first, second = runs[before], runs[after]
    min_sizes = align_sizes(first, second, worst_case)
    rows, class_rows = compute_paired_accuracy(*min_sizes, sizes), {}
    labels = first.results["label"].iloc[find_shared_rows(first, second)[0]].astype(float)
    if not (first.summary["labelled"] and second.summary["labelled"]):
        rows = rows[1:]
    elif labels.nunique() > 1:
        names = get_display_names(first)
        by_label = compute_paired_class_accuracy(*min_sizes, labels.to_numpy(), sizes)
        class_rows = {names[label]: label_rows for label, label_rows in by_label.items()}
    return ModelPair(before, after, second.unit, rows, class_rows, get_protocol(second).targeted)
