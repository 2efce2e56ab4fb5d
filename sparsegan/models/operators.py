"""List the operators that a model applies after its last layer with weights."""

import re
from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from sparsegan.models.classifier import Classifier
from sparsegan.models.onnx import OnnxModel
from sparsegan.models.placement import list_script_graphs

_LAYER_OPERATOR = re.compile(r"_?conv.*|linear.*|matmul.*|addmm|mm|gemm|einsum")


class _OperatorRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(getattr(func, "__name__", "").partition(".")[0].strip("_"))
        return func(*args, **(kwargs or {}))


def list_head_operators(model: Classifier, run_model: Callable[[], object]) -> set[str]:
    """Return the lower-case names of the operators after the last convolution or linear layer.

    Args:
        model: Its graph is read if it is ONNX or TorchScript.
        run_model: Calls `model` once. The torch functions that it calls are recorded.
    """
    if isinstance(model.net, OnnxModel):
        return _select_head([name.lower() for name in model.net.operator_types])
    recorder, model_names = _OperatorRecorder(), list[str]()
    # The hooks exclude what `run_model` computes before and after the model's forward pass.
    with (
        model.register_forward_pre_hook(lambda *_: recorder.names.clear()),
        model.register_forward_hook(lambda *_: model_names.extend(recorder.names), prepend=True),
        recorder,
    ):
        run_model()
    graphs = "".join(list_script_graphs(model.net))
    return _select_head(model_names) | _select_head(re.findall(r"aten::(\w*[^\W_])", graphs))


def _select_head(names: list[str]) -> set[str]:
    layer_indices = [index for index, name in enumerate(names) if _LAYER_OPERATOR.fullmatch(name)]
    return set(names[layer_indices[-1] + 1 if layer_indices else 0 :])
