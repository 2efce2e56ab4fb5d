"""Check that RobustnessMonitor passes a network the same inputs as the user's step does."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from sparsegan.utils.errors import ConfigError

_RELATIVE_TOLERANCE = 0.02  # of the largest input magnitude; covers half-precision rounding
_MAX_RECORDED_CALLS = 16


def _register_input_hooks(
    modules: Iterable[nn.Module], record: Callable[[nn.Module, Tensor], None]
) -> ExitStack:
    """Call `record` with each module's first 4-D input, until the returned stack is closed."""

    def call_record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.ndim == 4)
        if (images := next(inputs, None)) is not None:
            record(module, images.detach())

    stack = ExitStack()
    for module in modules:
        if not isinstance(module, torch.jit.ScriptModule):
            stack.enter_context(module.register_forward_pre_hook(call_record, with_kwargs=True))
    return stack


class InputCheck:
    """Records the inputs of a network's modules in the monitor's call, and then in the step's.

    `raise_on_mismatch` compares them at the earliest module that both call, since the step may
    bypass `forward` and call a submodule. `call_model` runs the monitor's model on the first images
    of the step's batch.
    """

    def __init__(self, network: nn.Module, call_model: Callable[[], object]) -> None:
        self._expected: dict[nn.Module, Tensor] = {}  # in call order
        self._module: nn.Module | None = None
        self._actual: list[Tensor] = []

        def record_expected(module: nn.Module, images: Tensor) -> None:
            self._expected.setdefault(module, images.to(torch.float32, copy=True))

        with _register_input_hooks(network.modules(), record_expected):
            call_model()
        self._call_indices = {module: index for index, module in enumerate(self._expected)}
        self._hooks = _register_input_hooks(self._expected, self._record_actual)

    def _record_actual(self, module: nn.Module, images: Tensor) -> None:
        if self._module is None or self._call_indices[module] < self._call_indices[self._module]:
            self._module, self._actual = module, []
        if module is self._module and len(self._actual) < _MAX_RECORDED_CALLS:
            self._actual.append(images.to(torch.float32, copy=True))

    def remove_hooks(self) -> None:
        self._hooks.close()

    def raise_on_mismatch(self, *, allow_augmentation: bool) -> None:
        """With `allow_augmentation`, only the inputs' mean and standard deviation must agree."""
        self.remove_hooks()
        if self._module is None:
            return
        expected = self._expected[self._module]
        is_match = _has_similar_statistics if allow_augmentation else _contains_first_image
        if any(is_match(actual, expected) for actual in self._actual):
            return
        raise ConfigError(
            f"The step passes {_describe_inputs(self._actual[0])} to "
            f"{type(self._module).__name__}, but RobustnessMonitor would pass "
            f"{_describe_inputs(expected)}. Pass the step's transform, such as "
            "preprocess=lambda x: (x - mean) / std, or move it into forward. The arguments mean "
            "and std apply only to a DataLoader that normalises."
        )


def _contains_first_image(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape[1:] != expected.shape[1:]:
        return False
    differences = (actual - expected[0]).flatten(1).abs().amax(1)
    return bool(differences.min() <= _RELATIVE_TOLERANCE * expected.abs().max())


def _has_similar_statistics(actual: Tensor, expected: Tensor) -> bool:
    std, mean = torch.std_mean(expected)
    tolerance = std + _RELATIVE_TOLERANCE * expected.abs().max()
    return bool((actual.mean() - mean).abs() <= tolerance and actual.std() <= 2 * tolerance)


def _describe_inputs(images: Tensor) -> str:
    shape = " x ".join(map(str, images.shape[1:]))
    return f"inputs of {shape} in [{images.min():.3g}, {images.max():.3g}]"
