"""Dispatch a model spec to its loader. To add a file format, add its suffix to `FILE_LOADERS`."""

import copy
import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import jit, nn

from sparsegan.config import ModelOptions, Task
from sparsegan.config.urls import is_model_url
from sparsegan.data import Preprocess
from sparsegan.models.adapters import ADAPTERS, TaskAdapter
from sparsegan.models.adapters.torchvision_detectors import is_torchvision_detector
from sparsegan.models.checkpoints import (
    get_constructor_arguments,
    load_checkpoint_weights,
    refresh_derived_state,
)
from sparsegan.models.cifar import NETWORKS
from sparsegan.models.classifier import Classifier, FunctionModule
from sparsegan.models.exported import is_torchscript_file, load_exported_program, load_torchscript
from sparsegan.models.hubs import HUB_LOADERS
from sparsegan.models.onnx import load_onnx_model
from sparsegan.models.resizing import Resize
from sparsegan.models.served import load_served_model
from sparsegan.models.task_hints import describe_task_mismatch
from sparsegan.models.transforms import decompose_transform, set_transform
from sparsegan.utils.errors import ConfigError, ModelSetupError, reraise_as_user_error
from sparsegan.utils.files import hash_file
from sparsegan.utils.unpickling import read_checkpoint
from sparsegan.utils.usercode import import_object
from sparsegan.utils.weights import HARDENED_WEIGHTS_FILE, load_weights, read_weights_metadata

FILE_LOADERS = {".onnx": load_onnx_model, ".pt2": load_exported_program}
USER_TRANSFORM_NAME = "your own"  # stored in the run identity
_HUB_SHAPE_HINT = (
    "A new head needs --num_classes, and another img_size needs --size. For other constructor "
    "arguments, build the network in --model file.py:name."
)
Model = Callable[..., Any]  # a module, or any function from images to scores


def copy_module(module: nn.Module) -> nn.Module:
    with reraise_as_user_error("Cannot copy the model", "Pass it as a spec, file.py:name."):
        return copy.deepcopy(module)


def load_model(
    spec: str | Model, options: ModelOptions | None = None, task: Task = Task.CLASSIFICATION
) -> Classifier:
    """Return a model of float images `(N, C, H, W)` in [0, 1].

    Args:
        spec: A value of --model, a module, or a function from images to scores `(N, classes)`.
        options: The weights to load, and overrides of the model's preprocessing.
        task: Selects the member of `ADAPTERS` that converts the outputs. Those of a classifier or
            a custom task are returned unchanged.
    """
    options, spec_name = options or ModelOptions(), spec.lower() if isinstance(spec, str) else ""
    path = Path(options.weights).expanduser() if options.weights else None
    path = path / HARDENED_WEIGHTS_FILE if path and path.is_dir() else path
    if options.weights_key and not path:
        raise ConfigError("--weights_key needs --weights.")
    if path and spec_name.endswith(".onnx"):
        raise ConfigError("An ONNX file takes no --weights.")
    if options.transform_input is not None and not spec_name.startswith("torchvision:"):
        raise ConfigError("--transform_input is only for torchvision:googlenet and inception_v3.")
    if options.zero_shot_classes and not spec_name.startswith("hf:"):
        raise ConfigError("--zero_shot_classes is only for hf: models such as CLIP.")
    if options.prompt and not options.zero_shot_classes:
        raise ConfigError("--prompt needs --zero_shot_classes.")
    if options.detector_layout and task != Task.DETECTION:
        raise ConfigError(describe_task_mismatch("A model with --detector_layout", Task.DETECTION))
    for name in ("max_queries", "request_size"):
        if (value := getattr(options, name)) is not None and not (value > 0 and is_model_url(spec)):
            raise ConfigError(f"--{name} must be >= 1, and needs a URL as --model, got {value}.")
    checkpoint = read_checkpoint(path) if path else None
    if path and isinstance(spec, nn.Module):  # the caller's module keeps its own weights
        spec = copy_module(spec)
    unwrapped = _build_model(spec, options, checkpoint, task) if isinstance(spec, str) else spec
    model = as_classifier(unwrapped, ADAPTERS.get(task))
    if is_torchvision_detector(model.net) and task not in (Task.DETECTION, Task.CUSTOM):
        raise ModelSetupError(describe_task_mismatch(type(model.net).__name__, Task.DETECTION))
    if path:
        hint = _HUB_SHAPE_HINT if spec_name.startswith(("timm:", "torchvision:")) else ""
        load_checkpoint_weights(model.net, checkpoint, options.weights_key, path, hint)
        refresh_derived_state(model.net)
        model.class_names = model.class_names or read_weights_metadata(path).get("class_names")
    model.output = model.output if options.output is None else options.output
    model.is_batch_dependent |= _is_dynamically_quantized(model.net)
    if isinstance(model, TaskAdapter):
        model.configure(options)
    _configure_preprocessing(model, options)
    return model


def as_classifier(model: Model, adapter: type[Classifier] | None = None) -> Classifier:
    """Wrap `model`. A Classifier is shallow-copied, so that the caller's is not modified.

    Args:
        model: A module or a function.
        adapter: The class of the result. If None, that of a `TaskAdapter` is kept.
    """
    adapter = adapter or (type(model) if isinstance(model, TaskAdapter) else Classifier)
    if not isinstance(model, Classifier):
        return adapter(model if isinstance(model, nn.Module) else FunctionModule(model))
    copy = adapter(model.net, model.preprocess, *model.get_normalization(), model.class_names)
    copy.copy_settings(model)
    return copy


def _build_model(spec: str, options: ModelOptions, checkpoint: Any, task: Task) -> Model:
    if is_model_url(spec):
        return load_served_model(spec, options)
    prefix, _, name = spec.partition(":")
    if name and prefix.lower() in HUB_LOADERS:
        return HUB_LOADERS[prefix.lower()](name, options, checkpoint, task)
    path = Path(spec).expanduser()
    suffix = path.suffix.lower()
    if re.search(r":\w+$", spec) and not path.exists():
        return _load_from_code(spec, options, checkpoint)
    if suffix in (*FILE_LOADERS, ".pt", ".pth") and not path.is_file():
        raise ModelSetupError(f"There is no file {path}.")
    if suffix in FILE_LOADERS or (path.is_file() and is_torchscript_file(path)):
        model = FILE_LOADERS.get(suffix, load_torchscript)(path, options, task)
        model.file_digest = model.file_digest or hash_file(path)
        return model
    if suffix == ".py":
        raise ModelSetupError(f"Name the function or class that builds the model: {spec}:name.")
    if suffix in (".pt", ".pth"):
        raise ModelSetupError(
            f"{path} is not TorchScript. For a checkpoint, pass the network as --model "
            f"file.py:name, and --weights {path}."
        )
    if path.is_file() and suffix not in (".safetensors", ".ckpt"):
        raise ModelSetupError(f"Cannot load {path}: expected an ONNX, TorchScript or .pt2 file.")
    state, description = load_weights(spec, "classifier")
    model = build_builtin_classifier(description)
    model.load_state_dict(state)
    return model.eval()


def _load_from_code(spec: str, options: ModelOptions, checkpoint: Any) -> Model:
    """Load `file.py:name`, which is a module instance, a factory function or a class."""
    model, arguments = import_object(spec), {}
    if inspect.isclass(model) and options.weights:
        arguments = get_constructor_arguments(model, checkpoint, Path(options.weights))
    if not isinstance(model, nn.Module):
        with reraise_as_user_error(f"{spec} failed"):
            model = model(**arguments)
    if not callable(model):
        raise ModelSetupError(f"{spec} must return a module or a function, got {type(model)}.")
    return model


def build_builtin_classifier(description: dict[str, Any]) -> Classifier:
    """Return the untrained classifier that the metadata of a weights file describes."""
    architecture, names = description["architecture"], description["class_names"]
    inputs = description["preprocessing"]
    net = NETWORKS[architecture["name"]](inputs["channels"], len(names), architecture["width"])
    preprocess = Preprocess(tuple(inputs["size"]), channels=inputs["channels"])
    model = Classifier(net, preprocess, inputs["mean"], inputs["std"], names)
    model.architecture = architecture
    return model


def get_builtin_description(model: Classifier) -> dict[str, Any] | None:
    """Return the argument from which `build_builtin_classifier` builds `model`, if there is one."""
    size, channels = model.preprocess.size, model.preprocess.channels
    if not (model.architecture and size) or model.preprocess != Preprocess(size, channels=channels):
        return None
    mean, std = model.get_normalization()
    return {
        "architecture": model.architecture,
        "class_names": model.class_names,
        "preprocessing": {"size": list(size), "channels": channels, "mean": mean, "std": std},
    }


def _is_dynamically_quantized(net: nn.Module) -> bool:
    """Dynamic quantization computes its scale from the entire batch."""
    graphs = (getattr(x, "graph", "") for x in net.modules() if isinstance(x, jit.ScriptModule))
    has_eager_layer = any("quantized.dynamic" in type(x).__module__ for x in net.modules())
    return has_eager_layer or any("_dynamic(" in str(graph) for graph in graphs)


def _configure_preprocessing(model: Classifier, options: ModelOptions) -> None:
    """Override the model's own preprocessing with `options`."""
    kernels = (x for x in model.net.parameters() if not nn.parameter.is_lazy(x) and x.ndim == 4)
    in_channels = next((kernel.shape[1] for kernel in kernels), None)
    default = model.preprocess
    inferred_channels = in_channels if in_channels in (1, 3) else None
    channels = options.channels or default.channels or inferred_channels
    size, crop = options.get_input_size() or default.size, options.crop or default.crop
    model.preprocess = replace(default, size=size, crop=crop, channels=channels)
    if options.transform is not None:
        _set_user_transform(model, options)
    mean, std = model.get_normalization()
    model.set_normalization(options.mean or mean, options.std or std)
    model.bgr = model.bgr if options.bgr is None else options.bgr
    if options.resize_inside:
        if not (model.preprocess.size or model.preprocess.transform):
            raise ConfigError("--resize_inside needs --size or --transform.")
        model.resize = Resize(model.preprocess)
        model.preprocess = model.preprocess.without_resizing()


class _ImportedTransform:
    """The transform at `file.py:name`. It is pickled as that spec, so it may contain lambdas."""

    def __init__(self, spec: str) -> None:
        self.spec, self.function = spec, import_object(spec)
        if inspect.isfunction(self.function) and not inspect.signature(self.function).parameters:
            with reraise_as_user_error(f"{spec} failed"):
                self.function = self.function()
        if not callable(self.function):
            raise ConfigError(f"--transform {spec} must be callable, got {self.function!r}.")

    def __call__(self, image: Any) -> Any:
        return self.function(image)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.spec,)

    def __deepcopy__(self, memo: object) -> _ImportedTransform:
        return self  # without this, copying a model would import the file again


def _set_user_transform(model: Classifier, options: ModelOptions) -> None:
    if options.size or options.crop:
        raise ConfigError("--transform cannot be combined with --size or --crop.")
    function = options.transform
    if isinstance(function, str):
        function = _ImportedTransform(function)
    elif not callable(function):
        raise ConfigError(f"transform must be a function or file.py:name, got {function!r}.")
    transform = decompose_transform(function, USER_TRANSFORM_NAME, model.preprocess.channels)
    normalizes = any(transform.mean or ()) or set(transform.std or [1]) != {1}
    if normalizes and (options.mean or options.std):
        raise ConfigError("The transform already normalizes the images. Omit --mean and --std.")
    set_transform(model, transform, always=True)
