"""A model behind a server of the Open Inference Protocol (KServe V2, Triton, MLServer)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsegan.config import ModelOptions
from sparsegan.data import Preprocess
from sparsegan.models.classifier import Classifier
from sparsegan.models.inference_client import InferenceClient
from sparsegan.utils.errors import ConfigError, ServerError

_INPUT_DATATYPES = ("FP32", "FP64", "UINT8")
_DEFAULT_REQUEST_SIZE = 32  # images
_MAX_REQUEST_VALUES = 2**20


class ServedModel(nn.Module):
    """Sends images `(N, C, H, W)` in the layout and datatype of the model's metadata.

    Attributes:
        image_shape: (C, H, W), with -1 for a side of any length.
    """

    def __init__(self, client: InferenceClient, request_size: int | None = None) -> None:
        super().__init__()
        self.client, metadata = client, client.fetch_metadata()
        try:
            (description,) = metadata["inputs"]
            self.input_name, self.datatype = description["name"], description["datatype"]
            shape = [int(size) for size in description["shape"]]
        except KeyError, TypeError, ValueError:
            raise ServerError(
                f"The metadata at {client.url} must describe exactly one input. Expected a URL "
                "such as http://HOST/v2/models/NAME."
            ) from None
        if len(shape) not in (3, 4) or self.datatype not in _INPUT_DATATYPES:
            raise ServerError(
                f"Expected an image input with 3 or 4 dimensions and a datatype in "
                f"{_INPUT_DATATYPES}, got shape {shape} and {self.datatype!r}."
            )
        self.has_batch_dimension, (first, middle, last) = len(shape) == 4, shape[-3:]
        self.fixed_size = max(shape[0], 0) if self.has_batch_dimension else 1
        self.request_size = request_size
        if first not in (1, 3) and last not in (1, 3):
            raise ServerError(f"Expected an input with 1 or 3 channels, got shape {shape}.")
        self.is_channels_last = first not in (1, 3)
        self.image_shape = (last, first, middle) if self.is_channels_last else (first, middle, last)

    def forward(self, images: Tensor) -> dict[str, Any]:
        inputs = images.detach().cpu()
        if self.datatype == "UINT8":
            inputs = (inputs * 255).round().clamp(0, 255).byte()
        array = (inputs.permute(0, 2, 3, 1) if self.is_channels_last else inputs).numpy()
        default_size = min(max(_MAX_REQUEST_VALUES // array[0].size, 1), _DEFAULT_REQUEST_SIZE)
        size = self.fixed_size or self.request_size or default_size
        parts = [self._infer_batch(array[n : n + size]) for n in range(0, len(array), size)]
        outputs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return {
            name: x if x.dtype.kind == "U" else torch.from_numpy(x).to(images.device)
            for name, x in outputs.items()
        }

    def _infer_batch(self, images: np.ndarray) -> dict[str, np.ndarray]:
        padded = np.resize(images, (self.fixed_size or len(images), *images.shape[1:]))
        tensor = {
            "name": self.input_name,
            "datatype": self.datatype,
            "shape": padded.shape if self.has_batch_dimension else padded.shape[1:],
            "data": padded.ravel().tolist(),
        }
        response = self.client.run_inference({"inputs": [tensor]}, len(padded))
        try:
            return {x["name"]: _decode(x, len(padded))[: len(images)] for x in response["outputs"]}
        except KeyError, TypeError, ValueError, AttributeError:
            raise ServerError(
                f"{self.client.url} did not return outputs for {len(padded)} images in the "
                "format of the Open Inference Protocol."
            ) from None


def _decode(tensor: dict[str, Any], image_count: int) -> np.ndarray:
    datatype, shape = tensor["datatype"], list(tensor["shape"])
    dtype = str if datatype == "BYTES" else np.float32 if datatype.startswith("FP") else np.int64
    shape = shape if shape[:1] == [image_count] else [image_count, *shape]
    return np.array(tensor["data"], dtype).reshape(shape)


def load_served_model(url: str, options: ModelOptions) -> Classifier:
    """Read the metadata of the model at `url`, and return it with its input size."""
    net = ServedModel(InferenceClient(url, options.max_queries), options.request_size)
    if net.datatype == "UINT8" and (options.mean or options.std):
        raise ConfigError("The served model takes UINT8 images. Omit --mean and --std.")
    channels, height, width = net.image_shape
    size = (height, width) if min(height, width) > 0 else None
    model = Classifier(net, Preprocess(size, channels=channels))
    model.file_digest = net.client.url
    return model
