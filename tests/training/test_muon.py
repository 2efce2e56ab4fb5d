from copy import deepcopy
from functools import partial

import pytest
import torch
from timm.optim import muon as timm_muon
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from sparsegan.training.muon import Muon


@pytest.mark.parametrize("fast", [False, True])
def test_update_is_orthogonal_and_uses_bfloat16_only_if_accelerated(fast, monkeypatch):
    monkeypatch.setattr("sparsegan.training.muon.has_fast_bfloat16", lambda _: fast)
    dtypes = set()

    class DtypeRecorder(TorchFunctionMode):
        def __torch_function__(self, func, _, args=(), kwargs=None):
            output = func(*args, **(kwargs or {}))
            dtypes.add(getattr(output, "dtype", None))
            return output

    weights = torch.zeros(4, 4, requires_grad=True)
    weights.grad = 1 + torch.eye(4)  # its singular values are 5, 1, 1 and 1
    with DtypeRecorder():
        Muon([weights]).step()
    assert (torch.bfloat16 in dtypes) == fast
    assert torch.linalg.cond(weights) < 2


def test_updates_match_timm_and_resume_from_its_state(monkeypatch):
    monkeypatch.setattr("sparsegan.training.muon.has_fast_bfloat16", lambda _: False)
    orthogonalize_in_float32 = partial(timm_muon.zeropower_via_newtonschulz, dtype=torch.float32)
    monkeypatch.setattr(timm_muon, "zeropower_via_newtonschulz", orthogonalize_in_float32)
    torch.manual_seed(0)
    shapes = [(8, 4, 3, 3), (8, 36), (12, 5), (12, 5), (8, 1, 3, 3), (2, 9), (7,), ()]
    expected, actual = ([torch.zeros(shape) for shape in shapes] for _ in range(2))
    reference_groups, groups = (
        [{"params": [x], "lr": 0.01 * index} for index, x in enumerate(parameters, 1)]
        for parameters in (expected, actual)
    )
    options = {"momentum": 0.9, "nesterov": True, "ns_steps": 4, "fallback_lr_scale": 0.2}
    reference, optimizer = timm_muon.Muon(reference_groups, **options), Muon(groups)
    for step in range(4):
        if step == 2:
            optimizer.load_state_dict(deepcopy(reference.state_dict()))
        for expected_parameter, actual_parameter in zip(expected, actual, strict=True):
            expected_parameter.grad = actual_parameter.grad = torch.randn_like(expected_parameter)
        reference.step()
        optimizer.step()
    torch.testing.assert_close(actual, expected)


def test_launch_count_does_not_grow_with_the_parameter_count():
    class LaunchCounter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += not func.is_view
            return func(*args, **(kwargs or {}))

    def count_launches(layer_count):
        parameters = [torch.ones(shape) for shape in [(8, 8, 3, 3), (8,)] * layer_count]
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        optimizer = Muon([{"params": [parameter]} for parameter in parameters])
        optimizer.step()
        with LaunchCounter() as counter:
            optimizer.step()
        return counter.count

    assert count_launches(2) == count_launches(20) < 50
