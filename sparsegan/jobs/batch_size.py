"""The default number of images that an attack run searches and saves together."""

import math
import time

import torch

from sparsegan.attacks import Attack
from sparsegan.engine.runtime.batching import round_down_to_power_of_two
from sparsegan.evaluation.task import EvaluationTask

_STATE_BYTES_PER_PIXEL = 256  # the peak of GreedySwap's search state, with a safety margin
_HOST_STATE_BYTES = 2**32
_FREE_MEMORY_FRACTION = 0.4  # the model's activations use the remainder
_CHUNKS_PER_STATIC_BATCH = 16  # calls stay full until most images of the batch have finished
_MAX_BATCH_SECONDS = 60  # estimated from the model alone; the search may double it
_MAX_EMULATED_BATCH_SECONDS = 900  # for `static_shapes=True` on a CPU, which emulates a GPU
_MAX_TIMED_IMAGES = 128


def choose_batch_size(task: EvaluationTask, attack: Attack, world_size: int) -> int:
    """Return the largest useful batch size that fits the memory and `_MAX_BATCH_SECONDS`.

    It is then reduced so that each of the `world_size` ranks gets equally many batches.
    """
    batching = attack.create_victim(task.model, task.shape, task.device, task.criterion).batching
    image_count, pixel_count = len(task.images), task.shape[1:].numel()
    if batching.static_shapes:
        max_size = _CHUNKS_PER_STATIC_BATCH * batching.chunk_size
    else:
        max_size = max(4 * batching.chunk_size, min(2**19 // pixel_count, 512))
    # Rounding keeps these two limits equal between runs, unless the conditions differ greatly.
    memory_limit = _get_state_bytes(task.device) / (_STATE_BYTES_PER_PIXEL * pixel_count)
    max_size = min(max_size, round_down_to_power_of_two(memory_limit))
    is_emulated = attack.static_shapes and task.device.type == "cpu"
    max_seconds = _MAX_EMULATED_BATCH_SECONDS if is_emulated else _MAX_BATCH_SECONDS
    timed_count = min(batching.chunk_size, image_count, _MAX_TIMED_IMAGES)
    seconds_per_image = attack.estimate_passes() * _measure_pass_seconds(task, timed_count)
    max_size = min(max_size, round_down_to_power_of_two(max_seconds / seconds_per_image))
    return math.ceil(image_count / (world_size * math.ceil(image_count / max_size / world_size)))


def _get_state_bytes(device: torch.device) -> float:
    """Return the memory that the search state may use on `device`."""
    if device.type != "cuda":
        return _HOST_STATE_BYTES
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return _FREE_MEMORY_FRACTION * (torch.cuda.mem_get_info(device)[0] + cached_bytes)


def _measure_pass_seconds(task: EvaluationTask, image_count: int) -> float:
    """Return the duration of one forward pass, in a call on `image_count` images."""
    images = task.first_image.expand(image_count, -1, -1, -1)
    if task.device.type != "cpu":  # the first call of a size selects its kernels
        task.compute_logits(images)
    start_time = time.perf_counter()
    task.compute_logits(images)
    return (time.perf_counter() - start_time) / image_count
