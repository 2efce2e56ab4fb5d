"""Determine the classes of a model that returns only a label."""

from collections.abc import Sequence

from torch import Tensor

from sparsegan.config import AttackSettings
from sparsegan.data import Source
from sparsegan.data.classes import ClassMapping, build_class_mapping, load_class_list
from sparsegan.data.names import parse_integer
from sparsegan.models import Classifier
from sparsegan.models.labels import DEFAULT_CLASS_COUNT, LabelEncoder, find_one_hot_rows
from sparsegan.utils.errors import ConfigError


def are_encoded_labels(logits: Tensor) -> bool:
    """Return whether one image's `logits` are those of a label with an unknown class count."""
    return len(logits) == DEFAULT_CLASS_COUNT and bool(find_one_hot_rows(logits[None]))


def configure_label_encoder(
    model: Classifier, source: Source, settings: AttackSettings
) -> Sequence[str] | None:
    """Take the classes from the settings, the model or the data's labels. Return their names."""
    labels = sorted(set(source.sample_labels()[1]))
    integers = [parse_integer(label) for label in labels]
    data_names = source.class_names or (labels if None in integers else None)
    if settings.num_classes or model.class_names:
        count = settings.num_classes or len(model.class_names or ())
    elif settings.classes:
        count = len(load_class_list(settings.classes, data_names or labels, 1000).entries)
    elif labels:
        count = len(data_names) if data_names else max(x or 0 for x in integers) + 1
    else:
        raise ConfigError("The model returns only a label. Pass --num_classes or --classes.")
    count = max(count, 2)
    names = model.class_names or (data_names if len(data_names or ()) == count else None)
    class_list = build_class_mapping(source, count, names, settings.classes).class_list
    model.label_encoder = LabelEncoder(ClassMapping(count, class_list, bool(settings.classes)))
    return names
