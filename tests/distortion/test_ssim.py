import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics.functional.image import structural_similarity_index_measure

from sparsegan.distortion.ssim import compute_ssim
from sparsegan.runs.records import measure_rows


def make_pairs(shape):
    """Return bright, smooth originals, and copies with zero, sparse and dense perturbations."""
    generator = torch.Generator().manual_seed(0)
    originals = torch.randint(225, 240, (5, *shape), generator=generator, dtype=torch.uint8)
    fractions = torch.tensor([0, 0, 0.002, 0.05, 1]).view(5, 1, 1, 1)
    images = originals ^ 21 * (torch.rand(originals.shape, generator=generator) < fractions).byte()
    images[1, 0, -1, 1] = 0
    return originals, images


@pytest.mark.parametrize("shape", [(3, 11, 11), (1, 17, 50), (3, 64, 33)])
def test_ssim_equals_torchmetrics(shape):
    originals, images = make_pairs(shape)
    expected = structural_similarity_index_measure(
        images.double(), originals.double(), data_range=255.0, reduction="none"
    )
    assert compute_ssim(originals, images).tolist() == pytest.approx(expected.tolist(), abs=1e-6)


class EmulateTF32(TorchDispatchMode):
    """Truncates the float32 inputs of convolutions and matrix products to 10 mantissa bits."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("convolution", "mm", "bmm", "addmm", "baddbmm"):
            args = [
                (x.view(torch.int32) & -(2**13)).view(torch.float32)
                if getattr(x, "dtype", None) == torch.float32
                else x
                for x in args
            ]
        return function(*args, **(kwargs or {}))


def test_measurements_do_not_depend_on_tf32_or_autocast():
    originals, images = make_pairs((3, 24, 24))
    expected = measure_rows(originals, images)
    with EmulateTF32():
        assert measure_rows(originals, images) == expected
        inexact = structural_similarity_index_measure(
            images[1:2].float(), originals[1:2].float(), data_range=255.0
        )
    assert abs(inexact - expected[1]["ssim"]) > 1e-3  # the emulation does affect float32 filters
    with torch.autocast("cpu"):
        assert measure_rows(originals, images) == expected
