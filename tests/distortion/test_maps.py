import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_fixtures import make_images
from scipy import ndimage, stats

from sparsegan.data import Preprocess, open_source
from sparsegan.distortion import health, load_distortion, pixel_weights
from sparsegan.distortion.maps import compute_sigma_map
from sparsegan.utils.weights import load_weights


@given(
    st.integers(1, 40),
    st.integers(1, 40),
    st.sampled_from([1, 3]),
    st.sampled_from(["sigma", "cifar10", "natural"]),
)
def test_maps_accept_any_image_shape(height, width, channels, name):
    images = make_images(2, (channels, height, width))
    rho = load_distortion(name)(images)
    assert rho.shape == (2, 1, height, width)
    assert 0 <= rho.min() <= rho.max() <= 1
    assert rho.equal(load_distortion(name)(images / 255))


def test_natural_map_correlates_with_texture_on_photos():
    images = torch.stack(
        [Preprocess((224, 224), channels=3)(x) for x in open_source("samples").items[:5]]
    )
    metrics = health(load_distortion("natural")(images), images)
    assert metrics["spread"] >= 0.05
    assert metrics["texture_correlation"] <= -0.6
    assert load_weights("natural", "generator")[1]["command"].startswith("sparsegan train --config")


def test_pixel_weights_interpolate_between_percentiles():
    weights = pixel_weights(torch.arange(101.0).view(1, 1, 1, -1)).flatten()
    assert weights[[0, 25, 34, 70, 100]].tolist() == pytest.approx([1, 1, 0.8, 0, 0])
    assert (pixel_weights(torch.ones(1, 1, 3, 3)) == 1).all()


def test_sigma_uses_direction_of_lower_variance():
    stripes = torch.tensor([0.0, 1, 0]).expand(1, 1, 3, 3)
    assert compute_sigma_map(stripes)[0, 0, 1, 1] == 0
    assert compute_sigma_map(stripes * stripes.mT)[0, 0, 1, 1] == pytest.approx((2 / 9) ** 0.25)


def test_health_matches_scipy():
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(3, 3, 9, 14, generator=generator)
    textures = []
    for luminance in images.double().mean(1).numpy():
        laplacian = np.abs(ndimage.laplace(luminance, mode="nearest"))
        total, count = (
            ndimage.uniform_filter(x, 3, mode="constant") for x in (laplacian, np.ones((9, 14)))
        )
        textures.append((total / count).ravel())
    rho = (np.random.default_rng(0).random((3, 126)) - textures).round(1)  # with tied ranks
    correlations = [stats.spearmanr(*pair).statistic for pair in zip(rho, textures, strict=True)]
    expected = {
        "mean_rho": rho.mean(),
        "spread": rho.std(1, ddof=1).mean(),
        "texture_correlation": np.mean(correlations),
    }
    assert health(torch.tensor(rho).view(3, 1, 9, 14), images) == pytest.approx(expected)
