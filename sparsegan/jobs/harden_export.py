"""Export the weights and the W&B metrics of a hardening run."""

from pathlib import Path
from typing import Any

from sparsegan.models import Classifier
from sparsegan.models.classifier import FunctionModule
from sparsegan.models.specs import get_builtin_description
from sparsegan.utils.weights import HARDENED_WEIGHTS_FILE, save_weights

_MAX_WANDB_CLASSES = 100


def save_hardened_weights(run_directory: Path, model: Classifier, metadata: dict[str, Any]) -> Path:
    """Save the state dict that the user's code loads, and return its path.

    A model with a known architecture is also saved as a self-contained classifier.
    """
    path, net = run_directory / HARDENED_WEIGHTS_FILE, model.net
    user_module = net.used[0] if isinstance(net, FunctionModule) and len(net.used) == 1 else net
    names = {"class_names": model.class_names} if model.class_names else {}
    save_weights(path, user_module, {"kind": "weights", **names, **metadata})
    if description := get_builtin_description(model):
        metadata = {"kind": "classifier", **description, **metadata}
        save_weights(run_directory / "classifier.safetensors", model, metadata)
    return path


def flatten_metrics(summary: dict[str, Any]) -> dict[str, float]:
    """Return the test metrics under W&B's keys, per class too up to `_MAX_WANDB_CLASSES`."""
    metrics = {}
    classes = summary["per_class"] if len(summary["per_class"]) <= _MAX_WANDB_CLASSES else {}
    for stage in ("before", "after"):
        for row in summary["before_and_after"]:
            name = f"robust_accuracy_at/{row['size']}" if row["size"] else "clean_accuracy"
            metrics[f"{stage}/{name}"] = row[stage]
        for class_name, entry in classes.items():
            prefix = f"{stage}/per_class/{class_name}"
            metrics[f"{prefix}/clean_accuracy"] = entry[stage]["clean_accuracy"]
            for size, accuracy in entry[stage]["robust_accuracy_at"].items():
                metrics[f"{prefix}/robust_accuracy_at/{size}"] = accuracy
    return metrics
