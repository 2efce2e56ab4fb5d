"""Default batch size and number of loader processes for a training job."""

import os
import shutil
from pathlib import Path

import torch
from torch import Tensor, nn

from sparsegan.engine.runtime.victim_model import VictimModel

BASE_BATCH_SIZE, _MAX_BATCH_SIZE = 64, 1024
_PIXELS_PER_CUDA_BATCH = 2**20  # below this, kernel launch overhead dominates for a small network
_MIN_BATCHES_PER_EPOCH = 8
_ACTIVATION_MEMORY_FRACTION = 0.6
_MAX_WORKERS = 12
_BATCHES_PER_WORKER = 3  # in shared memory: two prefetched and one being written
_SHARED_MEMORY_DIRECTORY = Path("/dev/shm")


def choose_cuda_batch_size(
    pixel_count: int, image_count: int, bytes_per_image: int, memory_bytes: int
) -> int:
    """Return a power of two that saturates a GPU, and whose activations fit in `memory_bytes`.

    `pixel_count` is per image, and `image_count` is per device.
    """
    size = min(_PIXELS_PER_CUDA_BATCH // pixel_count, image_count // _MIN_BATCHES_PER_EPOCH)
    size = min(max(size, BASE_BATCH_SIZE), _MAX_BATCH_SIZE)
    size = min(size, int(_ACTIVATION_MEMORY_FRACTION * memory_bytes) // max(bytes_per_image, 1))
    return 1 << max(size.bit_length() - 1, 0)


def measure_activation_bytes(model: nn.Module, image: Tensor) -> int:
    """Return the bytes that autograd saves per image, for a uint8 `image` on the model's device."""
    victim = VictimModel(model, image.shape)

    def measure_batch(batch_size: int) -> int:
        storages: dict[int, torch.UntypedStorage] = {}

        def record_storage(tensor: Tensor) -> None:
            if tensor.layout == torch.strided:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        hooks = torch.autograd.graph.saved_tensors_hooks(record_storage, lambda _: image)
        with victim.enter_evaluation_mode(), torch.enable_grad(), hooks:
            victim(image.float().repeat(batch_size, 1, 1, 1).requires_grad_())
        return sum(storage.nbytes() for storage in storages.values())

    return max(measure_batch(2) - measure_batch(1), 0)  # the difference excludes the weights


def choose_worker_count(device: torch.device, local_rank_count: int, batch_bytes: int) -> int:
    """Return 0 on a CPU, whose cores run the model. Otherwise use this rank's idle cores."""
    if device.type != "cuda":
        return 0
    core_count = os.process_cpu_count() or 1
    has_cpu_binding = "SLURM_CPUS_PER_TASK" in os.environ and core_count < (os.cpu_count() or 1)
    worker_count = min(core_count // (1 if has_cpu_binding else local_rank_count) - 1, _MAX_WORKERS)
    if _SHARED_MEMORY_DIRECTORY.is_dir():  # may be only 64 MB; workers crash if it is full
        free_bytes = shutil.disk_usage(_SHARED_MEMORY_DIRECTORY).free // local_rank_count
        worker_count = min(worker_count, free_bytes // (_BATCHES_PER_WORKER * batch_bytes))
    return max(worker_count, 0)
