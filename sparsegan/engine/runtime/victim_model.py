"""The user's model, as a function from 8-bit intensities to the outputs that a criterion reads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from sparsegan.config import Task
from sparsegan.criteria import Criterion, Misclassification, Outputs
from sparsegan.criteria.tensors import concatenate_batches
from sparsegan.engine.fast_paths.operations import Model, call_model_code
from sparsegan.engine.runtime.batching import Batching
from sparsegan.engine.runtime.cache import RuntimeCache, get_shared_cache
from sparsegan.engine.runtime.eager_execution import (
    KeepActivationsMode,
    has_reentrant_checkpoint,
    set_compiler_stance,
)
from sparsegan.engine.runtime.errors import convert_model_errors
from sparsegan.engine.runtime.logits import LogitCaptureMode, convert_to_logits
from sparsegan.engine.runtime.model_state import get_model_device, list_model_tensors
from sparsegan.engine.runtime.output_layout import OutputLayout
from sparsegan.engine.runtime.report import Component, get_active_report
from sparsegan.models.labels import LabelEncoder
from sparsegan.models.modes import set_evaluation_mode
from sparsegan.utils.backends import disable_tf32, use_deterministic_cudnn
from sparsegan.utils.errors import ModelSetupError, UserError, is_out_of_memory


class VictimModel:
    """Calls a module, or any function from images in [0, 1] to scores.

    Args:
        model: The user's model.
        shape: Of one image, (C, H, W).
        chunk_size: The most images in one call. None selects a size for the device.
        static_shapes: Pad calls to a few batch sizes. None means only on CUDA.
        input_device: The device of a model that has no tensors. None keeps each input's own.
        criterion: Selects the outputs. None is `Misclassification`.

    Attributes:
        layout: Of the outputs of the latest call.
    """

    def __init__(
        self,
        model: Model,
        shape: torch.Size,
        chunk_size: int | None = None,
        static_shapes: bool | None = False,
        input_device: torch.device | None = None,
        criterion: Criterion | None = None,
    ) -> None:
        if not callable(model):
            raise ModelSetupError(f"model must be a module or a function, got {type(model)}.")
        self.model, self.shape, self.device = model, shape, get_model_device(model) or input_device
        dtypes = (x.dtype for x in list_model_tensors(model) if x.is_floating_point())
        self.dtype = next(dtypes, torch.float32)
        device = self.device or torch.device("cpu")
        static_shapes = device.type == "cuda" if static_shapes is None else static_shapes
        self.batching = Batching.for_device(device, shape[1:].numel(), chunk_size, static_shapes)
        self.cache, self.label_encoder = RuntimeCache(), LabelEncoder()
        self.criterion, self.layout = criterion or Misclassification(), OutputLayout()
        self._returns_class_scores = self.criterion.task == Task.CLASSIFICATION
        # The first call determines both.
        self.may_end_in_softmax = self._returns_class_scores
        self.may_return_probabilities: bool | None = None
        # The first differentiable call determines both.
        self._has_checkpoint: bool | None = None
        self.has_reentrant_checkpoint = False

    @property
    def chunk_size(self) -> int:
        return self.batching.chunk_size

    @contextmanager
    def enter_evaluation_mode(self) -> Iterator[None]:
        """Set evaluation mode and deterministic kernels, and leave inference mode and autocast."""
        with (
            torch.inference_mode(False),
            set_evaluation_mode(self.model),
            torch.no_grad(),
            torch.autocast(self.device.type if self.device else "cpu", enabled=False),
            set_compiler_stance("force_eager"),
            use_deterministic_cudnn(),
        ):
            yield

    @contextmanager
    def freeze_parameters(self) -> Iterator[None]:
        """Clear `requires_grad`, so that `.backward()` in an attack function fills no `.grad`."""
        trainable = [tensor for tensor in list_model_tensors(self.model) if tensor.requires_grad]
        if any(map(Tensor.is_inference, trainable)):
            raise ModelSetupError(
                "The model has weights that were created under torch.inference_mode, and autograd "
                "cannot use them. Create them outside it, or pass Trainer(inference_mode=False)."
            )
        try:
            for parameter in trainable:
                parameter.requires_grad_(False)
            yield
        finally:
            for parameter in trainable:
                parameter.requires_grad_(True)

    @contextmanager
    def open_cache(self) -> Iterator[None]:
        """Use the run's cache, or else a temporary one. Enter it in evaluation mode."""
        if shared_cache := get_shared_cache():
            shared_cache.bind_model(self.model, self.shape)
            self.cache, max_size = shared_cache, shared_cache.max_chunk_size or self.chunk_size
            self.batching.chunk_size = min(self.chunk_size, max_size)
        try:
            yield
        finally:
            if not shared_cache:
                self.cache.clear_entries()

    def convert_to_inputs(self, images: Tensor) -> Tensor:
        """Return the model's input, (N, C, H, W) in [0, 1], from intensities in [0, 255]."""
        return (images.reshape(-1, *self.shape) / 255).to(self.dtype)

    def __call__(self, images: Tensor, forward: Model | None = None) -> Tensor:
        """Return the packed outputs (N, values) of one chunk of intensities in [0, 255].

        `layout` unpacks them. For a classifier they are the logits. `forward` is called in place
        of the model.
        """
        inputs = self.convert_to_inputs(self.batching.pad_batch(images))
        capture, keep_activations = LogitCaptureMode(), KeepActivationsMode()
        may_checkpoint = self._has_checkpoint is not False and torch.is_grad_enabled()
        get_active_report().model_inputs += len(inputs)
        with (
            convert_model_errors(),
            disable_tf32() if inputs.is_cuda else nullcontext(),
            capture if self.may_end_in_softmax else nullcontext(),
            keep_activations if may_checkpoint else nullcontext(),
        ):
            output = call_model_code(self.model if forward is None else forward, inputs)
        if self._returns_class_scores:
            output = self.label_encoder.encode_output(output, inputs)
        outputs = self.criterion.select_outputs(output)
        if self._returns_class_scores:
            outputs = self._convert_scores(outputs, capture, len(inputs))
        packed, self.layout = OutputLayout.pack_outputs(outputs, len(inputs))
        if self._has_checkpoint is None and packed.requires_grad:
            self._has_checkpoint = keep_activations.found_checkpoint
            self.has_reentrant_checkpoint = has_reentrant_checkpoint(packed)
        return packed[: len(images)].to(images.device)

    def _convert_scores(self, scores: Tensor, capture: LogitCaptureMode, count: int) -> Tensor:
        captured_logits = capture.get_logits(scores)
        self.may_end_in_softmax = captured_logits is not None
        if self.may_return_probabilities is None:
            self.may_return_probabilities = not (scores < 0).any()
        return convert_to_logits(
            scores if captured_logits is None else captured_logits,
            count,
            may_be_probabilities=self.may_return_probabilities,
        )

    def map_chunks(self, count: int, function: Callable[[slice], tuple[Any, ...]]) -> list[Any]:
        """Concatenate the outputs of `function` over slices of `range(count)`.

        A slice that runs out of memory is retried without CUDA graphs, and then in halves.
        """
        outputs, start = [], 0
        while start < count:
            size = self.batching.get_call_size(count - start)
            try:
                outputs.append(function(slice(start, start + size)))
                start += size
            except (RuntimeError, UserError) as error:
                if not is_out_of_memory(error):
                    raise
                if not self._reduce_memory_use(size):
                    raise UserError("The device has too little memory for one image.") from error
        return [concatenate_batches(x) for x in zip(*outputs, strict=True)]

    def _reduce_memory_use(self, failed_size: int) -> bool:
        """Return False if nothing is left to reduce after a call on `failed_size` images."""
        if self.cache.graph_pool.release_memory():
            get_active_report().add_fallback(Component.CUDA_GRAPHS, "out of memory")
            return True
        if not (size := self.batching.get_padded_size(failed_size) // 2):
            return False
        self.batching.chunk_size = self.cache.max_chunk_size = size
        get_active_report().add_fallback(Component.CHUNK, f"out of memory, reduced to {size}")
        return True

    def compute_outputs(self, images: Tensor) -> Outputs:
        """Return the exact outputs of any number of images with intensities in [0, 255]."""
        device = self.device or images.device

        def run_chunk(chunk: slice) -> tuple[Outputs]:
            packed = self(images[chunk].to(device))
            return (self.layout.unpack_outputs(packed),)

        with self.enter_evaluation_mode():
            return self.map_chunks(len(images), run_chunk)[0]

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the criterion's summary (N, K) of the exact outputs: a classifier's logits."""
        return self.criterion.summarize_outputs(self.compute_outputs(images))

    def backpropagate(
        self, output: Tensor, inputs: list[Tensor], cotangent: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Return the gradients of `output` through the model. Unused `inputs` get zeros."""
        with convert_model_errors():
            if not self.has_reentrant_checkpoint:
                return call_model_code(
                    torch.autograd.grad, output, inputs, cotangent, materialize_grads=True
                )
            for tensor in inputs:  # such a checkpoint supports only `backward()`
                tensor.retain_grad()
            with self.freeze_parameters():
                call_model_code(output.backward, cotangent)
        return tuple(torch.zeros_like(x) if x.grad is None else x.grad for x in inputs)
