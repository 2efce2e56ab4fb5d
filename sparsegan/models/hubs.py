"""Load models from timm, torchvision and Hugging Face, each with its own preprocessing."""

from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from torch import nn

from sparsegan.config import ModelOptions, Task
from sparsegan.data import Preprocess
from sparsegan.data.classes import get_imagenet_names
from sparsegan.models.checkpoints import AUXILIARY_HEADS, matches_checkpoint
from sparsegan.models.classifier import Classifier
from sparsegan.models.huggingface import load_hf_model
from sparsegan.models.task_hints import describe_task_mismatch
from sparsegan.models.transforms import decompose_transform, set_transform
from sparsegan.utils.errors import (
    ConfigError,
    ModelSetupError,
    reraise_as_user_error,
)


def _reraise_hub_errors(spec: str, *, downloads: bool) -> AbstractContextManager[None]:
    hint = "Check the name and the network connection." if downloads else "Check the name."
    return reraise_as_user_error(f"Cannot load {spec}", hint)


def _check_num_classes(options: ModelOptions, pretrained_count: int) -> None:
    if not options.weights and options.num_classes not in (None, pretrained_count):
        raise ConfigError("--num_classes creates an untrained head. Pass its --weights too.")


def _create_timm_network(
    name: str, options: ModelOptions, checkpoint: Any
) -> tuple[Any, dict[str, Any]]:
    """Return the network, and the `img_size` and `in_chans` with which it matches `checkpoint`."""
    import timm

    create_network = partial(timm.create_model, name, num_classes=options.num_classes)
    sizes = dict.fromkeys([options.get_input_size(), None])
    reraise_errors = partial(_reraise_hub_errors, f"timm:{name}", downloads=checkpoint is None)
    for size, channels in product(sizes, (None, 1, 3)) if checkpoint is not None else ():
        net, arguments = None, {k: v for k, v in (("img_size", size), ("in_chans", channels)) if v}
        # Most convolutional networks take no img_size, and some reject certain values.
        with reraise_errors(), suppress(TypeError, AssertionError):
            net = create_network(**arguments)
        if net is not None and matches_checkpoint(net, checkpoint):
            return net, arguments
    with reraise_errors():
        return create_network(pretrained=checkpoint is None), {}


def _load_timm_model(name: str, options: ModelOptions, checkpoint: Any, task: Task) -> Classifier:
    import timm

    if task in (Task.DETECTION, Task.SEGMENTATION):
        raise ModelSetupError(describe_task_mismatch(f"timm:{name}", Task.CLASSIFICATION))
    is_headless = task == Task.EMBEDDING and not options.num_classes
    options = replace(options, num_classes=0) if is_headless else options
    net, arguments = _create_timm_network(name, options, checkpoint)
    if not is_headless:
        _check_num_classes(options, net.pretrained_cfg["num_classes"])
    config = timm.data.resolve_model_data_config(net)
    channels, height, width = config["input_size"]
    if arguments.get("in_chans", channels) != channels:
        channels = arguments["in_chans"]
        config |= {key: [sum(config[key]) / len(config[key])] for key in ("mean", "std")}
    preprocess = Preprocess((height, width), config["crop_pct"], config["interpolation"], channels)
    model = Classifier(net.eval(), preprocess, config["mean"], config["std"])
    if not (
        options.weights or is_headless
    ):  # the user's weights may have been trained on other classes
        is_third_party = ":" in name and ":timm/" not in name
        default_names = None if is_third_party else get_imagenet_names(net.num_classes)
        model.class_names = net.pretrained_cfg.get("label_names") or default_names
    if config["crop_mode"] != "center" or height != width:
        config["input_size"] = (channels, *(options.get_input_size() or (height, width)))
        config["crop_pct"] = options.crop or config["crop_pct"]
        function = timm.data.create_transform(**config, normalize=False)
        description = f"timm, {config['crop_mode']}"
        set_transform(model, decompose_transform(function, description, channels))
    return model


def _remove_unmatched_auxiliary_heads(net: nn.Module, checkpoint: Any) -> None:
    """Fine-tuning often drops these heads, or leaves them with the original number of classes."""
    if not matches_checkpoint(net, checkpoint):
        for name in ("aux_logits", *AUXILIARY_HEADS):
            if hasattr(net, name):
                setattr(net, name, False if name == "aux_logits" else None)


def _get_torchvision_task(architecture: str) -> Task:
    from torchvision import models

    modules = {Task.DETECTION: models.detection, Task.SEGMENTATION: models.segmentation}
    tasks = (key for key, module in modules.items() if architecture in models.list_models(module))
    return next(tasks, Task.CLASSIFICATION)


def _check_torchvision_task(spec: str, model_task: Task, task: Task) -> None:
    is_head_task = model_task == Task.CLASSIFICATION and task in (Task.MULTI_LABEL, Task.REGRESSION)
    if task not in (model_task, Task.CUSTOM) and not is_head_task:
        raise ModelSetupError(describe_task_mismatch(spec, model_task))


def _wrap_dense_network(
    net: nn.Module, preset: Any, class_names: list[str] | None, options: ModelOptions
) -> Classifier:
    """Wrap a segmenter, or a detector, which resizes and normalizes its inputs itself."""
    model = Classifier(net, Preprocess(None, None, "bilinear", 3), class_names=class_names)
    if hasattr(preset, "mean"):
        if getattr(net, "aux_classifier", None):
            net.register_module("aux_classifier", None)
        model.set_normalization(preset.mean, preset.std)
        if not options.size:
            set_transform(model, decompose_transform(preset, "torchvision, segmentation", 3))
    return model


def _load_torchvision_model(
    name: str, options: ModelOptions, checkpoint: Any, task: Task
) -> Classifier:
    from torchvision import models

    architecture, _, version = name.partition(".")
    arguments: dict[str, Any] = {"num_classes": options.num_classes} if options.num_classes else {}
    model_task = _get_torchvision_task(architecture.lower())
    if model_task != Task.CLASSIFICATION:
        arguments["weights_backbone"] = None  # all weights are loaded
    if is_inception := architecture in ("inception_v3", "googlenet"):
        arguments.update(transform_input=options.transform_input is not False, init_weights=False)
    if options.weights and architecture.startswith("vit_") and (size := options.get_input_size()):
        arguments["image_size"] = size[0]
    with _reraise_hub_errors(f"torchvision:{name}", downloads=not options.weights):
        weights = models.get_model_weights(architecture)[version.upper() or "DEFAULT"]
        _check_torchvision_task(f"torchvision:{name}", model_task, task)
        _check_num_classes(options, len(weights.meta["categories"]))
        pretrained_weights = None if options.weights else weights
        net = models.get_model(architecture, weights=pretrained_weights, **arguments)
        preset = weights.transforms()
        if model_task != Task.CLASSIFICATION:
            categories = None if options.weights else weights.meta["categories"]
            return _wrap_dense_network(net.eval(), preset, categories, options)
        side, resize_side = preset.crop_size[0], preset.resize_size[0]
    if is_inception and options.weights:
        _remove_unmatched_auxiliary_heads(net, checkpoint)
    # Preprocess floors side / crop, which rounding error must not take below `resize_side`.
    is_exact = int(side / (side / resize_side)) == resize_side
    crop = side / (resize_side if is_exact else resize_side + 1e-6)
    preprocess = Preprocess((side, side), crop, preset.interpolation.value, 3)
    names = None if options.weights else get_imagenet_names(1000)
    model = Classifier(net.eval(), preprocess, preset.mean, preset.std, names)
    if is_inception and options.weights and options.transform_input is None:
        model.unresolved_setting = (
            f"{options.weights} does not record the transform_input of {architecture}, which "
            "changes its predictions. Pass --transform_input true if training started from "
            "torchvision's pretrained weights, and false if from the constructor's default."
        )
    return model


HUB_LOADERS = {
    "timm": _load_timm_model,
    "torchvision": _load_torchvision_model,
    "hf": load_hf_model,
}
