"""Load ONNX files. onnxruntime computes reference outputs; the search uses a torch conversion."""

import ast
import hashlib
import logging
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsegan.config import ModelOptions, Task
from sparsegan.data import Preprocess
from sparsegan.models.classifier import Classifier
from sparsegan.models.conversion import ConvertedModel, is_conversion_only
from sparsegan.models.errors import call_wrapped_model, is_raised_by_wrapper
from sparsegan.models.onnx_conversion import TorchConversion
from sparsegan.models.onnx_graph import bypass_activations, remove_final_activations, remove_zipmaps
from sparsegan.models.outputs import (
    Outputs,
    attach_surrogate_gradient,
    call_in_batches,
    flatten_outputs,
    is_graph_required,
    is_score_candidate,
)
from sparsegan.models.threads import get_thread_count
from sparsegan.utils.errors import (
    ModelSetupError,
    format_exception_message,
    import_optional_dependency,
    reraise_as_user_error,
)

log = logging.getLogger("sparsegan")
_INPUT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16,
                 "tensor(double)": np.float64, "tensor(uint8)": np.uint8}  # fmt: skip
_CONVERSION_TOLERANCE = 1e-2  # the maximum error, as a fraction of the range of the scores
_PROBE_SIDES = (64, 224, 32)  # tried in order on a graph that declares no image size
_ANY_BATCH_SIZE = (1, sys.maxsize)
# For other tasks, a final sigmoid or softmax is part of the prediction.
_LOGIT_TASKS = (Task.CLASSIFICATION, Task.SEGMENTATION, Task.MULTI_LABEL)


class OnnxModel(ConvertedModel):
    """Takes float images `(N, C, H, W)`, regardless of the graph's batch size, layout and dtype.

    Attributes:
        operator_types: The types of the graph's nodes, in order of execution.
        removed_activations: "Softmax" or "Sigmoid" for each output that now holds its logits.
    """

    def __init__(self, graph: bytes, path: Path) -> None:
        super().__init__()
        self.graph = graph
        self._session: tuple[int, Any] | None = None  # with its thread count
        with reraise_as_user_error(f"Cannot load {path}"):
            inputs = self.session.get_inputs()
        if len(inputs) != 1:
            raise ModelSetupError(f"{path} must have one input, got {[x.name for x in inputs]}.")
        shape = [x if isinstance(x, int) and x > 0 else None for x in inputs[0].shape]
        if len(shape) != 4 or inputs[0].type not in _INPUT_DTYPES:
            input_type = f"{inputs[0].type} of {inputs[0].shape}"
            raise ModelSetupError(f"{path} must take a batch of images, got a {input_type}.")
        self.input_name, self.input_dtype = inputs[0].name, _INPUT_DTYPES[inputs[0].type]
        self.channels_last = shape[3] in (1, 3) and shape[1] not in (1, 3)
        self.image_shape = [shape[i] for i in ((3, 1, 2) if self.channels_last else (1, 2, 3))]
        self.fixed_batch_size = shape[0]
        self.batch_range = (shape[0], shape[0]) if shape[0] else _ANY_BATCH_SIZE
        self.converted_batch_range = self.batch_range
        self.output_names = [output.name for output in self.session.get_outputs()]
        self.operator_types: list[str] = []
        self.removed_activations: dict[str, str] = {}
        self.converted = None

    @property
    def session(self) -> Any:
        """The onnxruntime session. Launching other ranks reduces its thread count."""
        thread_count = get_thread_count()
        if self._session is None or self._session[0] != thread_count:
            runtime = import_optional_dependency("onnxruntime", "onnx")
            options = runtime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = thread_count, 4
            # Spinning threads would compete with torch's for the cores.
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            session = runtime.InferenceSession(self.graph, options, ["CPUExecutionProvider"])
            self._session = thread_count, session
        return self._session[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None}

    def forward(self, images: Tensor) -> Outputs:
        inputs = self._to_graph_layout(images)
        if self.converted is not None and is_conversion_only():
            scores = call_in_batches(self.converted, inputs, *self.converted_batch_range)
            # Placeholders keep the indices that --output refers to.
            placeholder = inputs.new_empty((len(inputs), 0), dtype=torch.long)
            return {name: scores.get(name, placeholder) for name in self.output_names}
        outputs = call_in_batches(self._run_session, inputs, *self.batch_range)
        outputs = {name: output.to(inputs.device) for name, output in outputs.items()}
        if self.converted is not None and is_graph_required(images):
            scores = call_in_batches(self.converted, inputs, *self.converted_batch_range)
            for name, surrogate in scores.items():
                outputs[name] = attach_surrogate_gradient(surrogate, outputs[name])
        return outputs

    def convert_to_torch(
        self, model: Any, size: tuple[int, int] | None, is_needed: Callable[[Tensor], bool]
    ) -> None:
        """Set `converted` to a differentiable conversion of `model` that matches onnxruntime.

        It computes the outputs for which `is_needed` is true.

        Raises:
            ModelSetupError: If there is none.
        """
        inputs, outputs = self._probe_outputs(size)
        expected = {name: output for name, output in outputs.items() if is_needed(output)}
        if not expected:
            return  # the caller rejects such outputs, or uses them as labels
        # One call per batch is faster, so a fixed batch size is the last candidate.
        candidates = [(self.fixed_batch_size, _ANY_BATCH_SIZE), (None, self.batch_range)]
        for fixed_batch_size, batch_range in dict.fromkeys(candidates):
            try:
                converted = TorchConversion(model, list(expected), fixed_batch_size)
                actual = call_in_batches(converted, inputs.requires_grad_(), *batch_range)
                for name, scores in expected.items():
                    _check_agreement(actual[name], scores)
                torch.autograd.grad([actual[name].square().sum() for name in expected], inputs)
            except Exception as error:  # onnx2pytorch executes the user's graph
                failure = error
            else:
                self.converted, self.converted_batch_range = converted, batch_range
                return
        raise ModelSetupError(format_exception_message(failure)) from failure

    def _run_session(self, inputs: Tensor) -> Outputs:
        array = inputs.detach().float().numpy(force=True)
        array = np.rint(array).clip(0, 255) if self.input_dtype is np.uint8 else array
        feed = {self.input_name: np.ascontiguousarray(array, self.input_dtype)}
        values = call_wrapped_model(self.session.run, None, feed)
        results = dict(zip(self.output_names, values, strict=True))
        for name, result in results.items():
            if not (isinstance(result, np.ndarray) and result.dtype.kind in "biuf"):
                results[name] = np.empty((len(array), 0), np.int64)  # strings or a sequence
        return flatten_outputs(results)

    def _to_graph_layout(self, images: Tensor) -> Tensor:
        inputs = images.permute(0, 2, 3, 1) if self.channels_last else images
        return inputs * 255 if self.input_dtype is np.uint8 else inputs

    def _probe_outputs(self, size: tuple[int, int] | None) -> tuple[Tensor, Outputs]:
        """Return noise images in the graph's layout, and their outputs."""
        channels, height, width = self.image_shape
        image_count = 2 if self.fixed_batch_size == 3 else 3  # differs from a fixed batch size
        generator, failure = torch.Generator().manual_seed(0), None
        for rows, columns in [size] if size else zip(_PROBE_SIDES, _PROBE_SIDES, strict=True):
            shape = (image_count, channels or 3, height or rows, width or columns)
            inputs = self._to_graph_layout(torch.randint(256, shape, generator=generator) / 255)
            try:
                return inputs, call_in_batches(self._run_session, inputs, *self.batch_range)
            except Exception as error:
                if is_raised_by_wrapper(error):
                    raise
                failure = error
        raise ModelSetupError("the graph declares no image size, so pass --size") from failure


def _check_agreement(actual: Tensor, expected: Tensor) -> None:
    actual, expected = actual.float(), expected.float()
    finite = expected[expected.isfinite()]  # masked classes are -inf
    tolerance = _CONVERSION_TOLERANCE * float(finite.max() - finite.min()) + 1e-6
    if actual.shape != expected.shape or not actual.allclose(expected, rtol=0, atol=tolerance):
        raise ModelSetupError(f"its outputs differ from onnxruntime's by more than {tolerance:.3g}")


def _read_class_names(model: Any) -> list[str] | None:
    """Return the names in the metadata of an Ultralytics export, which is a dict's `repr`."""
    text = next((entry.value for entry in model.metadata_props if entry.key == "names"), "")
    with suppress(ValueError, SyntaxError, TypeError, LookupError):
        names = ast.literal_eval(text)
        return [str(names[index]) for index in range(len(names))]
    return None


def load_onnx_model(
    path: Path, options: ModelOptions, task: Task = Task.CLASSIFICATION
) -> Classifier:
    onnx = import_optional_dependency("onnx", "onnx")
    with reraise_as_user_error(f"Cannot load {path}"):
        model = onnx.load(path)
    operator_types = [node.op_type for node in model.graph.node]
    needs_logits = task in _LOGIT_TASKS
    removed_activations = remove_final_activations(model.graph) if needs_logits else {}
    # The run identity contains the digest of the graph at this step.
    digest = hashlib.sha256(model.SerializeToString()).hexdigest()[:16]
    class_names = remove_zipmaps(model.graph)
    if task != Task.CLASSIFICATION:
        class_names = class_names or _read_class_names(model)
    if needs_logits:
        removed_activations |= bypass_activations(model.graph)
    net = OnnxModel(model.SerializeToString(), path)
    net.operator_types, net.removed_activations = operator_types, removed_activations
    channels, height, width = net.image_shape
    if channels not in (None, 1, 3):
        raise ModelSetupError(f"{path} must take 1 or 3 channels, got {channels}.")
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            is_needed = (
                is_score_candidate if task == Task.CLASSIFICATION else torch.is_floating_point
            )
            net.convert_to_torch(model, options.get_input_size(), is_needed)
    except ModelSetupError as error:
        log.warning("%s has no gradients, because its conversion to torch failed: %s.", path, error)
    size = (height, width) if height and width else None
    classifier = Classifier(net, Preprocess(size, channels=channels), class_names=class_names)
    classifier.is_batch_dependent = any(name.startswith("DynamicQuant") for name in operator_types)
    classifier.file_digest = digest
    return classifier
