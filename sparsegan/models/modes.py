"""Switch a model between training and evaluation mode temporarily.

A module that overrides `train` or `eval` may merge adapters or manage caches there, so those
methods are called as the user would call them. For any other module, setting `training` is the
same, and also works on an exported program, which rejects both methods.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy

import torch
from torch import Tensor, nn

# Buffers that enable the observer of a fake quantizer in torch.ao and torchao.
_OBSERVER_FLAGS = ("observer_enabled", "static_enabled")
_STATELESS_PACKAGES = ("torch.nn.", "torch.jit.", "sparsegan.")  # in evaluation mode


@contextmanager
def set_evaluation_mode(model: object) -> Iterator[None]:
    """Put `model` in evaluation mode with its quantization observers disabled.

    On exit the modes, the observers, the buffers that forward passes update and the weights that
    `eval()` merges are restored.
    """
    if not isinstance(model, nn.Module):
        yield
        return
    modules = list(model.modules())
    roots = [root for root in find_mode_overrides(model) if any(map(_is_training, root.modules()))]
    with _undo_merge_rounding(roots), _restore_modes(modules), _freeze_buffers(modules):
        _set_flags_outside_overrides(model)
        for root in roots:
            _call_mode_method(root, training=False)
        yield


@contextmanager
def set_trainable_evaluation_mode(model: nn.Module, *, call_eval: bool) -> Iterator[None]:
    """Evaluation mode for the forward passes of one training step, inside `set_training_mode`.

    `train()` is called on exit, so no cache outlives the weights that it was computed from.

    Args:
        model: The model being trained.
        call_eval: If False, only set `training`, which leaves adapters unmerged and trainable.
    """
    modules = list(model.modules())
    with _restore_modes(modules), _freeze_buffers(modules):
        if call_eval:
            _set_flags_outside_overrides(model)
            for root in find_mode_overrides(model):
                _call_mode_method(root, training=False)
        else:
            _set_flags(modules, training=False)
        yield


@contextmanager
def set_training_mode(model: nn.Module) -> Iterator[None]:
    """Call `train()` on the modules that override it, and restore their modes on exit.

    Weights may be updated or loaded inside: adapters are unmerged, and caches are invalidated.
    """
    with _restore_modes(list(model.modules())):
        for root in find_mode_overrides(model):
            _call_mode_method(root, training=True)
        yield


@contextmanager
def restore_caches(model: nn.Module) -> Iterator[None]:
    """On exit, roll back the attributes of the modules that manage state in `train` or `eval`."""
    modules = [module for module in model.modules() if _overrides_mode(module)]
    snapshots = [
        (attributes, copy(attributes))
        for module in modules
        for attributes in (vars(module), *(x for x in vars(module).values() if type(x) is dict))
    ]
    try:
        yield
    finally:
        for attributes, snapshot in snapshots:
            attributes.clear()
            attributes.update(snapshot)


def find_mode_overrides(model: nn.Module) -> list[nn.Module]:
    """Return the outermost modules that override `train` or `eval`."""
    if _overrides_mode(model):
        return [model]
    return list(dict.fromkeys(x for child in model.children() for x in find_mode_overrides(child)))


def _is_training(module: nn.Module) -> bool:
    return getattr(module, "training", False)  # a frozen TorchScript module has no such attribute


def _overrides_mode(module: nn.Module) -> bool:
    """Return False for a `train` or `eval` that is a loop over data, such as `train(loader)`."""
    is_inherited = type(module).train is nn.Module.train and type(module).eval is nn.Module.eval
    if is_inherited and vars(module).keys().isdisjoint(("train", "eval")):
        return False
    if isinstance(module, torch.jit.ScriptModule):
        return False
    first = next(iter(inspect.signature(module.train).parameters.values()), None)
    takes_mode = first is not None and (
        first.name == "mode" or first.default is True or first.kind is first.VAR_POSITIONAL
    )
    eval_parameters = inspect.signature(module.eval).parameters.values()
    return takes_mode and not any(
        x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD for x in eval_parameters
    )


def _set_flags(modules: list[nn.Module], *, training: bool) -> None:
    for module in modules:
        if _is_training(module) != training and hasattr(module, "training"):
            module.training = training


def _set_flags_outside_overrides(module: nn.Module) -> None:
    if not _overrides_mode(module):
        if _is_training(module):
            module.training = False
        for child in module.children():
            _set_flags_outside_overrides(child)


def _call_mode_method(module: nn.Module, *, training: bool) -> None:
    try:
        if training:
            module.train(True)
        else:
            module.eval()
    except NotImplementedError:  # an exported program, or a module that contains one
        _set_flags(list(module.modules()), training=training)


@contextmanager
def _restore_modes(modules: list[nn.Module]) -> Iterator[None]:
    """`modules` lists parents before children, so a child's mode overrides its parent's call."""
    modes = [_is_training(module) for module in modules]
    try:
        yield
    finally:
        for module, training in zip(modules, modes, strict=True):
            if _is_training(module) != training:
                if _overrides_mode(module):
                    _call_mode_method(module, training=training)
                module.training = training


def _is_writable(tensor: Tensor) -> bool:
    is_dense = not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_inference() or tensor.is_quantized or 0 in tensor.stride())


@contextmanager
def _undo_merge_rounding(roots: list[nn.Module]) -> Iterator[None]:
    """`(weight + update) - update` differs from `weight` in its last bits, so restore those."""
    parameters = (x for root in roots for x in root.parameters() if _is_writable(x))
    snapshots = [(x, x.detach().clone()) for x in parameters if x.is_floating_point() and x.numel()]
    try:
        yield
    finally:
        for parameter, snapshot in snapshots:
            if (current := parameter.data).shape == snapshot.shape:
                tolerance = 16 * torch.finfo(snapshot.dtype).eps * snapshot.abs().max()
                current.copy_(snapshot.where((current - snapshot).abs() <= tolerance, current))


@contextmanager
def _freeze_buffers(modules: list[nn.Module]) -> Iterator[None]:
    """Disable observers, and on exit restore the persistent buffers of custom modules.

    Writes go through `.data`, which keeps version counters, and so autograd graphs, valid.
    """
    with ExitStack() as stack:
        for module in modules:
            if not module._buffers or isinstance(module, nn.modules.batchnorm._NormBase):
                continue
            is_stateless = type(module).__module__.startswith(_STATELESS_PACKAGES)
            for name, buffer in module.named_buffers(recurse=False):
                is_persistent = name not in module._non_persistent_buffers_set
                is_flag = name in _OBSERVER_FLAGS
                if (is_flag or (is_persistent and not is_stateless)) and _is_writable(buffer):
                    stack.callback(_restore_buffer, module, name, buffer, buffer.detach().clone())
                    if is_flag:
                        buffer.data.zero_()
        yield


def _restore_buffer(module: nn.Module, name: str, buffer: Tensor, snapshot: Tensor) -> None:
    current = getattr(module, name, None)
    if current is not None and current.shape == buffer.shape == snapshot.shape:
        buffer.data.copy_(snapshot)
        if current is not buffer and current.device == buffer.device:
            setattr(module, name, buffer)
    elif hasattr(module, "calculate_qparams"):  # an observer sizes its buffers on the first pass
        setattr(module, name, snapshot)
