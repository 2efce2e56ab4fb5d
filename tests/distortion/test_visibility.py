import numpy as np
import pytest
import torch
from flip_evaluator import evaluate
from hypothesis import given
from hypothesis import strategies as st

from sparsegan.distortion import visibility as visibility_module
from sparsegan.distortion.visibility import compute_flip_map, compute_visibility, find_flip_peak


def compute_reference_map(*pair):
    rgb_pair = (
        np.repeat(x, 3 // len(x), 0).transpose(1, 2, 0).astype("f4", order="C") for x in pair
    )
    return evaluate(*(x / 255 for x in rgb_pair), "LDR", True, False, False, {"ppd": 30})[0][..., 0]


@given(st.sampled_from([1, 3]), st.integers(1, 90), st.integers(40, 90), st.integers(0, 999))
def test_windowed_peak_matches_flip_evaluator(channels, height, width, seed):
    rng = np.random.default_rng(seed)
    original = rng.integers(256, size=(channels, height, width), dtype=np.uint8)
    image = original.copy()
    for _ in range(rng.integers(1, 5)):  # clipping moves many positions to the border
        y, x = (
            np.clip(rng.integers(-20, length + 20), 0, length - 1) for length in (height, width)
        )
        image[:, y : y + 2, x] ^= np.uint8(rng.integers(1, 256))
    expected, actual = compute_reference_map(original, image), find_flip_peak(original, image)
    assert actual.value == pytest.approx(expected.max(), abs=1e-5)
    assert expected[actual.row, actual.column] == pytest.approx(expected.max(), abs=1e-5)


def test_single_pixel_visibility_depends_on_contrast_but_not_on_image_size():
    peaks = []
    for side in (24, 600):
        originals = torch.full((4, 3, side, side), 128, dtype=torch.uint8)
        images = originals.clone()
        images[:, :, 12, 12] = torch.tensor([128, 130, 150, 255], dtype=torch.uint8)[:, None]
        peaks.append(compute_visibility(originals, images).tolist())
    assert peaks[0] == pytest.approx(peaks[1], abs=1e-5)
    assert 0 == peaks[0][0] < peaks[0][1] < 0.1 < peaks[0][2] < 0.5 < peaks[0][3] <= 1


@pytest.mark.parametrize("shape", [(3, 1, 1), (1, 5, 70), (3, 45, 33)])
def test_flip_map_matches_flip_evaluator(shape):
    rng = np.random.default_rng(0)
    originals = rng.integers(256, size=(3, *shape), dtype=np.uint8)
    originals[2] = 255 * (originals[2] > 127)  # saturated colours, which filtering clamps
    images = np.stack([originals[0] ^ 3, originals[1] // 9, 255 - originals[2]])
    actual = compute_flip_map(torch.from_numpy(originals), torch.from_numpy(images))
    expected = [compute_reference_map(*pair) for pair in zip(originals, images, strict=True)]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_batch_of_sparse_and_dense_perturbations_matches_flip_evaluator():
    rng = np.random.default_rng(0)
    originals = rng.integers(256, size=(8, 3, 70, 75), dtype=np.uint8)
    fractions = np.array([0, 3e-4, 1, 1e-3, 0, 0.01, 0.3, 3e-4])[:, None, None, None]
    images = originals ^ np.uint8(40) * (rng.random((8, 1, 70, 75)) < fractions)
    expected = [compute_reference_map(*pair).max() for pair in zip(originals, images, strict=True)]
    actual = compute_visibility(torch.from_numpy(originals), torch.from_numpy(images))
    assert actual.tolist() == pytest.approx(expected, abs=1e-5)


def test_float_memory_is_bounded_for_a_large_image(monkeypatch):
    value_counts = []

    def count_values(pixels):
        value_counts.append(pixels.numel())
        return torch.zeros(pixels.shape[2], *(side - 10 for side in pixels.shape[3:]))

    monkeypatch.setattr(visibility_module, "compute_flip", count_values)
    originals = torch.zeros(1, 1, 1024, 1024, dtype=torch.uint8)
    compute_visibility(originals, originals + 1)
    assert max(value_counts) <= 2**16 and sum(value_counts) >= 2 * originals.numel()
