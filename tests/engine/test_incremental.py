"""Incremental passes give the logits of dense passes, with fewer multiplications."""

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from model_fixtures import CountingModel, WrappedModel, make_images, make_labelled_images
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from sparsegan import attacks as A
from sparsegan.engine.fast_paths import incremental
from sparsegan.engine.fast_paths.incremental import IncrementalMode

CLEAN_INDICES = torch.arange(12) // 6


def make_candidates(shape, pixels=1, seed=0):
    clean = make_images(2, shape, seed) / 255
    images, generator = clean[CLEAN_INDICES], torch.Generator().manual_seed(seed)
    for _ in range(pixels):
        y, x = (torch.randint(side, (12,), generator=generator) for side in shape[1:])
        images[torch.arange(12), :, y, x] = 1
    return clean, images


@torch.no_grad()
def compare_with_dense(model, clean, images):
    """Assert that incremental and dense outputs agree, and return the ratio of their FLOPs."""
    with FlopCounterMode(display=False) as dense_counter:
        expected = model(images.clone())
    with FlopCounterMode(display=False) as incremental_counter:
        actual = IncrementalMode(0).run_model(
            lambda x: model(x).flatten(1), clean, CLEAN_INDICES, images
        )
    torch.testing.assert_close(actual, expected.flatten(1), rtol=1e-4, atol=1e-5)
    return incremental_counter.get_total_flops() / max(dense_counter.get_total_flops(), 1)


SIZE_PAIRS = st.tuples(st.integers(1, 4), st.integers(1, 4))


@given(
    st.lists(st.tuples(st.sampled_from("cgma"), SIZE_PAIRS, SIZE_PAIRS, SIZE_PAIRS), max_size=3),
    st.data(),
)
def test_stacked_window_operations_match_dense(layers, data):
    torch.manual_seed(0)
    model = nn.Sequential()
    for kind, kernel, stride, padding in layers:
        stride = tuple(min(step, 2) for step in stride)
        padding = tuple((p - 1) % (k // 2 + 1) for p, k in zip(padding, kernel, strict=True))
        pool = {"m": nn.MaxPool2d, "a": nn.AvgPool2d}.get(kind)
        geometry, groups = (kernel, stride, padding), 1 + (kind == "g")
        model.append(pool(*geometry) if pool else nn.Conv2d(2, 2, *geometry, groups=groups))
    compare_with_dense(model, *make_candidates((2, 37, 44), data.draw(st.integers(0, 3))))


def zero_first_channel(x):
    x[:, 0] = 0
    return x


def rectify_alias(x):
    alias = x
    x.relu_()
    return alias


RAMP = torch.linspace(0, 1, 20)
OPERATIONS = {
    "per channel": lambda x: (x - torch.arange(3.0).view(3, 1, 1)) / 2,
    "per column": lambda x: x * RAMP,
    "per image": lambda x: x / x.amax((1, 2, 3), keepdim=True),
    "assigned": zero_first_channel,
    "in place": rectify_alias,
    "residual": lambda x: x.add_(F.avg_pool2d(x, 3, 1, 1)),
    "concatenated channels": lambda x: torch.cat([x, F.max_pool2d(x, 3, 1, 1)], dim=1)[:, 1:4],
    "concatenated columns": lambda x: torch.cat([x, -x], 3),
    "by shape": lambda x: x * x.shape[2] / len(x) + torch.ones((), device=x.device, dtype=x.dtype),
    "numpy": lambda x: torch.from_numpy(x.numpy() ** 2),
    "batch statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "instance norm": F.instance_norm,
    "ceil mode": nn.MaxPool2d(3, 2, ceil_mode=True),
    "padding excluded": nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    "divisor override": nn.AvgPool2d(2, divisor_override=1),
    "dilated": nn.Conv2d(3, 3, 3, dilation=2),
    "same": nn.Conv2d(3, 3, 5, padding="same"),
    "reflected": nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect"),
    "prelu": nn.PReLU(3),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_matches_dense(name):
    first, last = nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(3, 2, 3)
    assert (
        compare_with_dense(
            lambda x: last(OPERATIONS[name](first(x))), *make_candidates((3, 20, 20))
        )
        < 0.9
    )


def test_a_resnet_needs_fewer_flops():
    torch.manual_seed(0)
    model = nn.Sequential(*list(torchvision.models.resnet18().eval().children())[:5])
    assert (
        compare_with_dense(model, *make_candidates((3, 96, 96))) < 0.4
    )  # a sixth is for the clean images


def build_wide_cnn():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(True), nn.Conv2d(64, 64, 3)
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(64, 3)).eval()


def run_scan(model):
    counting_model = CountingModel(model)
    attack = A.OnePixelScan(budget=70, precision="float32")
    with FlopCounterMode(display=False) as counter:
        result = attack(counting_model, *make_labelled_images(model, 3, (3, 32, 32)))
    return result, counting_model.forwards, counter.get_total_flops()


def test_a_scan_has_the_same_result_with_fewer_flops(monkeypatch):
    result, forwards, flops = run_scan(build_wide_cnn())
    monkeypatch.setattr(incremental, "MIN_MULTIPLICATIONS", torch.inf)
    dense, _, dense_flops = run_scan(build_wide_cnn())
    assert result.images.equal(dense.images) and result.forwards.equal(dense.forwards)
    assert forwards == result.forwards.sum() > 50 and flops < dense_flops / 2


def test_a_model_that_bypasses_dispatch_falls_back_to_dense():
    def read_without_dispatch(x):
        with torch._C.DisableTorchFunction():  # as a compiled extension does
            return x + 0 * x.sum().item()

    result, dense = (
        run_scan(WrappedModel(build_wide_cnn(), preprocess=read_without_dispatch))[0],
        run_scan(build_wide_cnn())[0],
    )
    assert result.images.equal(dense.images) and result.forwards.equal(dense.forwards)
