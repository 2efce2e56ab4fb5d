"""Parse conditions on a run's metrics, such as robust_accuracy_at.5>=0.4."""

import difflib
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sparsegan.evaluation.per_class import make_class_keys
from sparsegan.utils.errors import ConfigError

COMPARISONS = {">=": operator.ge, "<=": operator.le, "==": operator.eq, ">": operator.gt,
               "<": operator.lt}  # fmt: skip
# A class name is any text, so it is matched lazily up to a valid metric and comparison.
CONDITION_PATTERN = re.compile(
    r"\s*(?P<text>(?:per_class[./](?P<class_name>.+?)[./]"
    r"(?P<class_metric>[a-z]\w*(?:[./]\d+)?(?:[./](?:low|high))?)|(?P<metric>[\w./]+))"
    rf"\s*(?P<comparison>{'|'.join(COMPARISONS)})\s*(?P<bound>\d*\.?\d+)\s*(?P<percent>%)?)"
    r"\s*(?:,(?!\s*$)|$)",
    re.ASCII,
)
RATE_PATTERN = re.compile(r"accuracy|resistance|success|precision|recall|f1|visibility|map|miou")
TASK_METRIC_PATTERN = re.compile(r"clean_(map|miou)$|(map|miou)_at")
SIZE_METRIC_PATTERN = re.compile(r"median_interval|(mean|median)_(size|pixels|values)$")
# The metrics that a stronger attack lowers, and those that it raises.
DECREASING_PATTERN = re.compile(
    rf"robust_accuracy|target_resistance|(map|miou)_at|\w+_after$|{SIZE_METRIC_PATTERN.pattern}"
)
INCREASING_PATTERN = re.compile(r"success_|fooled$|accuracy_drop$")
GATE_EXIT_STATUS = 3  # of a command whose gate fails


class RequirementError(AssertionError):
    """A finished run does not meet its requirements."""


class Requirement(NamedTuple):
    """One condition: `metric comparison bound`, over all images or over those of one class."""

    text: str
    metric: str  # a key of summary.json, with a dot between levels
    comparison: str
    bound: float
    class_name: str | None = None

    @property
    def size(self) -> int | None:
        """The size at which the metric is measured, if any."""
        pattern = r"(?:robust_accuracy|target_resistance|map|miou)\w*_at|success_within"
        match = re.match(rf"(?:{pattern})\.([1-9]\d*)", self.metric)
        return int(match[1]) if match else None

    @property
    def is_size_metric(self) -> bool:
        """Whether the metric is a statistic of the perturbations' sizes."""
        return bool(SIZE_METRIC_PATTERN.match(self.metric))

    @property
    def is_task_metric(self) -> bool:
        """Whether the metric is mAP or mIoU."""
        return bool(TASK_METRIC_PATTERN.match(self.metric))

    @property
    def claims_robustness(self) -> bool:
        """Whether a stronger attack could make the condition false."""
        if DECREASING_PATTERN.match(self.metric):
            return not self.accepts(0) if self.comparison[0] != "<" else False
        if INCREASING_PATTERN.match(self.metric):
            maximum = math.inf if self.metric == "fooled" else 1
            return not self.accepts(maximum) if self.comparison[0] != ">" else False
        return False

    def accepts(self, value: float) -> bool:
        return bool(COMPARISONS[self.comparison](value, self.bound))

    def get_value(self, metrics: Mapping[str, Any]) -> float:
        """Return the metric: NaN if it is over no images, and infinity for a null median size."""
        value = dict(flatten_metrics(metrics)).get(self.metric)
        if value is not None:
            return value
        is_infinite = self.metric in ("median_size", "median_pixels") and metrics["attacked"]
        return math.inf if is_infinite else math.nan

    def validate_metric(self, metrics: Mapping[str, Any]) -> None:
        """Raise ConfigError unless `metrics` has this requirement's key."""
        names = list(dict(flatten_metrics(metrics)))
        if self.metric not in names:
            matches = difflib.get_close_matches(self.metric, names, 3)
            hint = f"Did you mean {' or '.join(matches)}?" if matches else "See docs/runs.md."
            raise ConfigError(f"This run has no metric {self.metric}. {hint}")

    def find_label(self, class_names: Sequence[str]) -> int:
        """Return the index of the class, from its key, its name before a comma, or its index."""
        keys, name = make_class_keys(class_names), str(self.class_name)
        short_names = [class_name.partition(",")[0] for class_name in class_names]
        for aliases in (keys, short_names, list(map(str, range(len(keys))))):
            if aliases.count(name) == 1:
                return aliases.index(name)
        matches = difflib.get_close_matches(name, keys, 3) or keys[:3]
        raise ConfigError(
            f"{self.text}: expected the name or index of exactly one class, such as "
            f"{' or '.join(map(repr, matches))}, got {name!r}."
        )


def parse_requirements(texts: str | Sequence[str] | None) -> list[Requirement]:
    """Parse texts, each of which holds one condition or several with commas between them.

    >>> text = "per_class.no. 2, worn.clean_accuracy>=90%, errors<1"
    >>> [x[1:] for x in parse_requirements(text)]
    [('clean_accuracy', '>=', 0.9, 'no. 2, worn'), ('errors', '<', 1.0, None)]
    """
    requirements = []
    for text in [texts] if isinstance(texts, str) else texts or ():
        remainder = text
        while True:
            if not (match := CONDITION_PATTERN.match(remainder)):
                raise ConfigError(
                    f'Expected a requirement such as "robust_accuracy_at.5>=0.4", got {text!r}. '
                    "In a shell it needs the quotes."
                )
            requirements.append(_build_requirement(match))
            if not (remainder := remainder[match.end() :]):
                break
    return list(dict.fromkeys(requirements))


def _build_requirement(match: re.Match[str]) -> Requirement:
    text, metric = match["text"].strip(), (match["metric"] or match["class_metric"])
    bound = float(f"{match['bound']}e-2" if match["percent"] else match["bound"])
    if bound > 1 and RATE_PATTERN.search(metric):
        raise ConfigError(f"{metric} must be in [0, 1], got {text!r}. Write 40% or 0.4.")
    metric = metric.replace("/", ".")
    return Requirement(text, metric, match["comparison"], bound, match["class_name"])


def flatten_metrics(
    metrics: Mapping[Any, Any], prefix: str = ""
) -> Iterator[tuple[str, float | None]]:
    """Yield the numbers of a summary with their dotted keys. An interval has `low` and `high`."""
    for key, value in metrics.items():
        if isinstance(value, list):
            value = dict(zip(("low", "high"), value, strict=False))
        if isinstance(value, Mapping):
            yield from flatten_metrics(value, f"{prefix}{key}.")
        elif isinstance(value, int | float | None):
            yield f"{prefix}{key}", value
