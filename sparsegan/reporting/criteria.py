"""What a run's criterion, its robust accuracy and its task metric mean, as sentences."""

from collections.abc import Mapping
from typing import Any

from sparsegan.criteria.embedding import DEFAULT_MAX_COSINE
from sparsegan.evaluation.views import get_view_class
from sparsegan.runs.run import Run
from sparsegan.utils.formatting import format_list


def _format_class_scope(run: Run, labels: list[int] | None) -> str:
    return f" of class {format_list(map(run.get_class_name, labels))}" if labels else ""


def _format_vanishing_goal(run: Run, options: Mapping[str, Any]) -> str:
    scope = _format_class_scope(run, options["classes"])
    objects = "every annotated object" if run.summary["labelled"] else "every object"
    if options["object_index"] is not None:
        objects = f"object {options['object_index']}"
    return f"make the detector miss {objects}{scope} at a score of {options['score_threshold']:g}"


def _format_segmentation_goal(run: Run, options: Mapping[str, Any]) -> str:
    pixels = f"{100 * options['fraction']:g}% of the pixels"
    pixels += _format_class_scope(run, options["classes"])
    return f"make {pixels} wrong" if run.summary["labelled"] else f"change the class of {pixels}"


def _format_embedding_goal(run: Run, options: Mapping[str, Any]) -> str:
    if options["min_cosine"] is not None:
        return f"raise the cosine with the paired image above {options['min_cosine']:g}"
    reference = "paired image" if run.summary["labelled"] else "clean embedding"
    max_cosine = DEFAULT_MAX_COSINE if options["max_cosine"] is None else options["max_cosine"]
    return f"lower the cosine with the {reference} below {max_cosine:g}"


def _format_tag_goal(run: Run, options: Mapping[str, Any]) -> str:
    names = map(run.get_class_name, options["tags"] or ())
    return f"flip one of the tags {format_list(names)}" if options["tags"] else "flip a tag"


def _format_regression_goal(run: Run, options: Mapping[str, Any]) -> str:
    reference = "true" if run.summary["labelled"] else "clean"
    return f"move an output more than {options['tolerance']:g} from its {reference} value"


_GOAL_FORMATTERS = {
    "sparsegan.criteria.ObjectVanishing": _format_vanishing_goal,
    "sparsegan.criteria.SegmentationError": _format_segmentation_goal,
    "sparsegan.criteria.EmbeddingDistance": _format_embedding_goal,
    "sparsegan.criteria.MultiLabelError": _format_tag_goal,
    "sparsegan.criteria.RegressionError": _format_regression_goal,
}


def format_criterion_goal(run: Run) -> str:
    """Return the success condition as a verb phrase, for any criterion but the default."""
    if formatter := _GOAL_FORMATTERS.get(run.criterion["name"]):
        return formatter(run, run.criterion)
    return f"meet the criterion {run.summary['criterion']}"


def explain_robust_accuracy(run: Run) -> str:
    """Return the definition of robust accuracy, or "" for `Misclassification`."""
    if run.is_classification or run.is_imperceptible:
        return ""
    return (
        "Robust accuracy at a size is the fraction of the evaluated images for which no "
        f"perturbation within that size was found to {format_criterion_goal(run)}. A lesser error "
        "counts as robust, and a clean image that already meets the criterion does not."
    )


def explain_task_metric(run: Run) -> str:
    """Return the definition of mAP or mIoU at a size, or "" if the run has neither."""
    title = get_view_class(run.task).metric_title
    if not title or run.is_imperceptible:
        return ""
    truth = "the annotations" if run.summary["labelled"] else "the clean predictions"
    return (
        f"{title} at a size is against {truth}, with each adversarial example truncated to that "
        f"size, and the other images clean. An attack on {title} itself could lower it further."
    )
