"""Find and load a network's weights in a checkpoint from any training script."""

import inspect
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from sparsegan.data.names import format_truncated_list
from sparsegan.utils.errors import AmbiguousInputError, ModelSetupError, reraise_as_user_error
from sparsegan.utils.unpickling import ObjectPlaceholder

State = Mapping[str, Any]
# Of GoogLeNet, Inception and torchvision's segmenters. They are only used in training.
AUXILIARY_HEADS = ("aux1", "aux2", "AuxLogits", "aux_classifier")
_WRAPPER_NAMES = ("module", "_orig_mod")  # added to keys by DataParallel and torch.compile
_LOSS_NAMES = ("loss", "loss_fn", "criterion")  # their class weights are not network weights


class _Hyperparameters(dict[str, Any]):
    """Replaces a constructor argument that was a dict or a Namespace."""

    def __init__(self, values: State) -> None:
        super().__init__(values)
        vars(self).update(values)


def _strip_wrapper_names(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES)


def _iter_mappings(value: Any, key_path: str = "") -> Iterator[tuple[str, State]]:
    """Yield each mapping nested in `value`, with its dotted key path."""
    if isinstance(value, Mapping):
        yield key_path, value
    if isinstance(value, Mapping | list | tuple) and key_path.count(".") < 4:
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _iter_mappings(member, f"{key_path}{key}.")


def _find_state_dicts(checkpoint: Any, net: nn.Module) -> dict[str, State]:
    """Return each state dict in `checkpoint` that has the parameter names of `net`, by key path."""
    names = [*map(_strip_wrapper_names, dict(net.named_parameters()) or net.state_dict())]
    states: dict[str, State] = {}
    for key_path, mapping in _iter_mappings(checkpoint) if names else ():
        keys = [_strip_wrapper_names(key) for key in mapping if isinstance(key, str)]
        for prefix in (key.removesuffix(names[0]) for key in keys if key.endswith(names[0])):
            if prefix[-1:] in ("", ".") and {prefix + name for name in names} <= set(keys):
                states[f"{key_path}{prefix}".rstrip(".")] = state = _select_prefix(mapping, prefix)
                # Quantized layers do not load without their version metadata.
                vars(state)["_metadata"] = _select_prefix(getattr(mapping, "_metadata", {}), prefix)
    return states


def _select_prefix(mapping: State, prefix: str) -> OrderedDict[str, Any]:
    items = ((_strip_wrapper_names(k), v) for k, v in mapping.items() if isinstance(k, str))
    return OrderedDict((k[len(prefix) :], v) for k, v in items if f"{k}.".startswith(prefix))


def _have_equal_weights(first: State, second: State) -> bool:
    shared_keys = [key for key in first.keys() & second.keys() if isinstance(first[key], Tensor)]
    return all(first[key].equal(second[key]) for key in shared_keys)


def _list_shape_mismatches(state: State, net: nn.Module) -> list[str]:
    parameters = {_strip_wrapper_names(name): value for name, value in net.named_parameters()}
    return [
        f"{name} is {tuple(state[name].shape)}, not {tuple(value.shape)}"
        for name, value in parameters.items()
        if not nn.parameter.is_lazy(value) and state[name].shape != value.shape
    ]


def _select_state_dict(checkpoint: Any, net: nn.Module, key: str | None, path: Path) -> State:
    if not (states := _find_state_dicts(checkpoint, net)):
        reason = _describe_key_mismatch(checkpoint, net)
        raise ModelSetupError(f"{path} does not match the model. {reason}")
    if key is not None:
        key_paths = format_truncated_list(key_path or "." for key_path in states)
        exact_matches = {k: state for k, state in states.items() if k == key.strip(".")}
        states = exact_matches or {k: x for k, x in states.items() if f".{key}." in f".{k}."}
        if not states:
            raise ModelSetupError(f"--weights_key {key}: {path} has the model at {key_paths}.")
    states = {k: x for k, x in states.items() if not _list_shape_mismatches(x, net)} or states
    first, *others = states.values()
    if not all(_have_equal_weights(first, other) for other in others):
        choices = [key_path or "." for key_path in states]
        message = f"{path} has several networks: {format_truncated_list(choices)}."
        raise AmbiguousInputError(
            f"{message} Select one with --weights_key.", "weights_key", choices
        )
    return max(states.values(), key=len)


def _describe_key_mismatch(checkpoint: Any, net: nn.Module) -> str:
    keys = [k for _, x in _iter_mappings(checkpoint) for k in x if isinstance(x[k], Tensor)]
    if not keys:
        return "It has no state dict. Save the model's state_dict(), not the model itself."
    missing_keys = [k for k in net.state_dict() if not any(str(x).endswith(k) for x in keys)]
    expected = format_truncated_list(missing_keys or net.state_dict(), 3)
    return f"Expected the keys {expected}, got {format_truncated_list(keys, 3)}."


def _get_wrapped_module(net: nn.Module) -> nn.Module | None:
    """Return the child that has all parameters of `net`, if any."""
    count = len(list(net.parameters()))
    return next((x for x in net.children() if count and len(list(x.parameters())) == count), None)


def load_checkpoint_weights(
    net: nn.Module, checkpoint: Any, key: str | None, path: Path, shape_hint: str
) -> None:
    """Load the weights at `key` (--weights_key) into `net`, or into the module that it wraps."""
    while (
        not _find_state_dicts(checkpoint, net) and (child := _get_wrapped_module(net)) is not None
    ):
        net = child
    state = _select_state_dict(checkpoint, net, key, path)
    message = f"{path} does not match the model"
    if mismatches := _list_shape_mismatches(state, net):
        details = format_truncated_list(mismatches, 2)
        raise ModelSetupError(f"{message}: {details}. {shape_hint}".strip())
    net_keys = {_strip_wrapper_names(name): name for name in net.state_dict()}
    layers = {name.partition(".")[0] for name in net_keys}
    # Keys outside the net's layers may belong to a loss or to a copy, such as an EMA.
    unused_keys = [name for name in state if name.partition(".")[0] not in layers]
    copies = {key_path.rpartition(".")[2] for key_path in _find_state_dicts(state, net)}
    ignored_names = {*copies, *_LOSS_NAMES, *AUXILIARY_HEADS}
    weight_keys = [name for name in unused_keys if name.endswith(("weight", "bias"))]
    if unexpected_keys := [x for x in weight_keys if x.partition(".")[0] not in ignored_names]:
        raise ModelSetupError(f"{message}: unexpected {format_truncated_list(unexpected_keys, 3)}.")
    weights = OrderedDict((net_keys.get(k, k), v) for k, v in state.items() if k not in unused_keys)
    vars(weights).update(vars(state))
    with reraise_as_user_error(message):
        net.load_state_dict(weights)


def matches_checkpoint(net: nn.Module, checkpoint: Any) -> bool:
    """Return whether `checkpoint` has every parameter of `net`, with the same shape."""
    states = _find_state_dicts(checkpoint, net).values()
    return any(not _list_shape_mismatches(state, net) for state in states)


def refresh_derived_state(net: nn.Module) -> None:
    """Make modules in evaluation mode recompute what they derive from weights that have changed.

    Such tensors are computed in `train(False)`, or cached until `train(True)`.
    """
    if not getattr(net, "training", False):
        with suppress(NotImplementedError):  # raised by an exported program
            net.train()
            net.eval()
    else:
        for child in net.children():
            refresh_derived_state(child)


def get_constructor_arguments(model_class: type, checkpoint: Any, path: Path) -> Any:
    """Return the arguments of `model_class` from the hyperparameters of a Lightning checkpoint.

    Lightning's `load_from_checkpoint` would import whatever the file names as `_instantiator`.
    """
    entries = checkpoint if isinstance(checkpoint, Mapping) else {}
    arguments, name = entries.get("hyper_parameters", {}), str(entries.get("hparams_name"))
    parameters = inspect.signature(model_class).parameters
    if isinstance(arguments, Mapping) and name in parameters and name != "kwargs":
        arguments = {name: _Hyperparameters(arguments)}
    elif isinstance(arguments, Mapping):
        has_kwargs = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
        keys = [key for key in arguments if key in parameters or (has_kwargs and key[0] != "_")]
        arguments = {key: arguments[key] for key in keys}
    if type_name := next(_iter_omitted_types(arguments), None):
        raise ModelSetupError(
            f"The hyperparameters in {path} contain a {type_name}, whose unpickling could run "
            f"code. Pass as --model a function that builds the {model_class.__name__}."
        )
    return arguments


def _iter_omitted_types(value: Any) -> Iterator[str]:
    value_type = value if isinstance(value, type) else type(value)
    if issubclass(value_type, ObjectPlaceholder):
        yield value_type.__name__
    elif isinstance(value, Mapping | list | tuple):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _iter_omitted_types(member)
