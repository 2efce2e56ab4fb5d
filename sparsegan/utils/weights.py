"""Weight files: safetensors, with the specification of the network in the metadata."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from sparsegan.utils.errors import ModelSetupError, reraise_as_user_error
from sparsegan.utils.files import RESOURCE_DIRECTORY, write_atomically
from sparsegan.utils.unpickling import read_checkpoint

FORMAT_VERSION = 2  # 2 adds maps with critics
HARDENED_WEIGHTS_FILE = "weights.safetensors"  # the plain state dict in a run directory of `harden`


def save_weights(path: Path, network: nn.Module, metadata: dict[str, Any]) -> None:
    # The tensors are copied, since safetensors rejects tied weights.
    state = network.state_dict()
    tensors = {name: value.to("cpu", copy=True).contiguous() for name, value in state.items()}
    entries = {"format_version": FORMAT_VERSION, **metadata}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, {k: json.dumps(v) for k, v in entries.items()}))


def find_weights(spec: str | Path, kind: str) -> Path:
    """Return the weights file for a path, a training run's directory or a pretrained name."""
    path, file_name = Path(spec).expanduser(), f"{kind}.safetensors"
    if path.is_dir():
        if not (path / file_name).exists() and (path / HARDENED_WEIGHTS_FILE).exists():
            raise ModelSetupError(
                f"{path} holds only weights. Pass the original --model, and --weights {path}."
            )
        path /= file_name
    if path.is_file():
        return path
    files = sorted((RESOURCE_DIRECTORY / "checkpoints").glob(f"*.{file_name}"))
    pretrained = {file.name.removesuffix(f".{file_name}"): file for file in files}
    if str(spec) not in pretrained:
        raise ModelSetupError(f"There is no {kind} at {path}. Shipped: {', '.join(pretrained)}.")
    return pretrained[str(spec)]


def read_weights_metadata(path: Path) -> dict[str, Any]:
    """Return the metadata of a file from `save_weights`, or an empty dict for any other file."""
    if path.suffix.lower() != ".safetensors":
        return {}
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    if not {"kind", "format_version"} <= metadata.keys():
        return {}
    return {key: json.loads(value) for key, value in metadata.items()}


def load_weights(spec: str | Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and metadata of a "generator" or "classifier", without executing code."""
    path = find_weights(spec, kind)
    with reraise_as_user_error(f"Cannot read {path}", error_type=ModelSetupError):
        if path.suffix == ".ckpt":
            checkpoint = read_checkpoint(path)
            metadata = checkpoint.get("sparsegan", {})
            tensors = {
                name.removeprefix("network."): value
                for name, value in checkpoint.get("state_dict", {}).items()
                if name.startswith("network.")
            }
        else:
            tensors, metadata = load_file(path), read_weights_metadata(path)
    if metadata.get("kind") != kind:
        message = f"{path} is not a {kind} from `sparsegan train`."
        hint = " For other weights, pass the network as --model and the file as --weights."
        raise ModelSetupError(message + hint if kind == "classifier" else message)
    if (version := metadata["format_version"]) > FORMAT_VERSION:
        raise ModelSetupError(f"{path} needs a newer sparsegan: its format_version is {version}.")
    return tensors, metadata


def hash_weights(network: nn.Module) -> str:
    """Return a hash of the state dict's tensors that is independent of their device."""
    hasher = hashlib.sha256()
    for value in network.state_dict().values():
        if isinstance(value, Tensor):
            flat = value.dequantize() if value.is_quantized else value.detach()
            hasher.update(flat.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:16]
