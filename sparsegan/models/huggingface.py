"""Load `hf:` models with the head that the task needs, and with their image processor."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor, nn

from sparsegan.config import ModelOptions, Task
from sparsegan.data import Preprocess
from sparsegan.data.class_lists import read_class_list
from sparsegan.models.adapters.transformers_models import (
    TransformersDetector,
    TransformersEmbedder,
    ZeroShotClassifier,
)
from sparsegan.models.classifier import Classifier
from sparsegan.models.task_hints import describe_task_mismatch, format_criterion_hint
from sparsegan.models.transforms import decompose_transform, set_transform
from sparsegan.utils.errors import (
    ConfigError,
    ModelSetupError,
    import_optional_dependency,
    reraise_as_user_error,
)

DEFAULT_PROMPT = "a photo of a {}."
# The suffix of the name of each task's model class. Other tasks use the classification head.
_HEAD_SUFFIXES = {
    Task.DETECTION: "ForObjectDetection",
    Task.SEGMENTATION: "ForSemanticSegmentation",
    Task.CLASSIFICATION: "ForImageClassification",
    Task.EMBEDDING: "",
}


def load_hf_model(name: str, options: ModelOptions, checkpoint: Any, task: Task) -> Classifier:
    transformers = import_optional_dependency("transformers", "hf")
    hint = "Check the name and the network connection."
    with reraise_as_user_error(f"Cannot load hf:{name}", hint), ExitStack() as stack:
        if transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()
            stack.callback(transformers.logging.enable_progress_bar)
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        head = _select_head(f"hf:{name}", config, options, task)
        net = _load_network(transformers, name, head, options).eval()
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        names: list[str] | None = [config.id2label[index] for index in range(config.num_labels)]
        if options.zero_shot_classes:
            names = _read_class_names(options.zero_shot_classes)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            net = _build_zero_shot_classifier(net, tokenizer, names, options.prompt)
        elif head == Task.EMBEDDING:
            net, names = TransformersEmbedder(net), None
        elif head == Task.DETECTION:
            net = TransformersDetector(net, processor)
        # These are the defaults if --size or --crop replaces the processor.
        method = Image.Resampling(getattr(processor, "resample", Image.Resampling.BICUBIC))
        keeps_aspect_ratio = dict(getattr(processor, "size", None) or {}).get("shortest_edge")
    if task != Task.CLASSIFICATION and names and names[0] == "LABEL_0":
        names = None  # transformers' placeholders
    is_cropped = keeps_aspect_ratio and task not in (Task.DETECTION, Task.SEGMENTATION)
    crop = (getattr(processor, "crop_pct", None) or 1.0) if is_cropped else None
    model = Classifier(net, Preprocess(None, crop, method.name.lower()), class_names=names)
    channels = getattr(config, "num_channels", None)
    function = partial(_compute_pixel_values, processor)
    set_transform(model, decompose_transform(function, type(processor).__name__, channels))
    if options.size or options.crop:
        channels = channels or (None if task == Task.CLASSIFICATION else model.preprocess.channels)
        model.preprocess = Preprocess(model.preprocess.size, crop, method.name.lower(), channels)
    return model


def _select_head(spec: str, config: Any, options: ModelOptions, task: Task) -> Task:
    """Return the key in `_HEAD_SUFFIXES` to load, or raise if the repository has another head."""
    architecture = (config.architectures or [""])[0]
    stored = next(key for key, suffix in _HEAD_SUFFIXES.items() if suffix in architecture)
    has_text_encoder = stored == Task.EMBEDDING and hasattr(config, "text_config")
    if options.zero_shot_classes:
        if not has_text_encoder or task not in (Task.CLASSIFICATION, Task.MULTI_LABEL):
            raise ConfigError(
                "--zero_shot_classes needs an image-text model such as CLIP, used as a classifier, "
                f"got {architecture or spec} for {task}."
            )
        return Task.EMBEDDING
    head = task if task in _HEAD_SUFFIXES else Task.CLASSIFICATION
    if task == Task.CUSTOM:
        return stored
    if head == Task.CLASSIFICATION and has_text_encoder and not options.weights:
        raise ModelSetupError(
            f"{spec} is an image-text model. Pass its class names as --zero_shot_classes, or "
            f"{format_criterion_hint(Task.EMBEDDING)}."
        )
    is_encoder = architecture.endswith("Model")
    is_other_head = stored != head and (stored != Task.EMBEDDING or is_encoder)
    if (
        is_other_head
        and not options.weights
        and (head, stored) != (Task.EMBEDDING, Task.CLASSIFICATION)
    ):
        raise ModelSetupError(describe_task_mismatch(spec, stored))
    return head


def _load_network(transformers: Any, name: str, head: Task, options: ModelOptions) -> nn.Module:
    model_class = getattr(transformers, f"AutoModel{_HEAD_SUFFIXES[head]}")
    net, loading_info = model_class.from_pretrained(
        name, output_loading_info=True, trust_remote_code=False
    )
    missing_keys = [x for x in loading_info["missing_keys"] if "num_batches_tracked" not in x]
    if missing_keys and not options.weights:
        if not all(key.startswith("pooler.") for key in missing_keys):
            raise ModelSetupError(f"hf:{name} has no trained weights for {missing_keys[:2]}.")
        net.pooler = None  # a classifier's checkpoint has none, and uses the class token
    return net


def _read_class_names(classes: str | list[str]) -> list[str]:
    """Return the names in a list, in a file, or in a comma-separated string."""
    if isinstance(classes, str) and ("," not in classes or Path(classes).expanduser().is_file()):
        entries = read_class_list(Path(classes).expanduser()).entries
        names = [synonyms[0] for _, synonyms in sorted(entries)]
    else:
        names = [
            str(x).strip() for x in (classes.split(",") if isinstance(classes, str) else classes)
        ]
    if len(names) < 2 or len(set(names)) < len(names) or "" in names:
        raise ConfigError(f"zero_shot_classes must be two or more distinct names, got {classes}.")
    return names


def _build_zero_shot_classifier(
    net: Any, tokenizer: Any, names: list[str], prompt: str | None
) -> nn.Module:
    prompt = prompt or DEFAULT_PROMPT
    if "{}" not in prompt:
        raise ConfigError(f"prompt must contain {{}} for the class name, got {prompt!r}.")
    if not hasattr(net, "logit_scale"):
        raise ModelSetupError(f"{type(net).__name__} has no `logit_scale`, unlike CLIP and SigLIP.")
    # SigLIP pools the last position, so it needs the padded length that it was trained with.
    padding = "max_length" if net.config.model_type.startswith("siglip") else True
    tokens = tokenizer(
        [prompt.replace("{}", name) for name in names],
        padding=padding,
        truncation=True,
        max_length=net.config.text_config.max_position_embeddings,
        return_tensors="pt",
    )
    return ZeroShotClassifier(net, tokens)


def _compute_pixel_values(processor: Any, image: Image.Image) -> Tensor:
    return processor(image, return_tensors="pt")["pixel_values"][0]
