"""Pack structured outputs into one tensor, so that every kind of pass handles only one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sparsegan.criteria import Outputs
from sparsegan.criteria.tensors import format_shapes, list_tensors
from sparsegan.utils.errors import ModelSetupError


@dataclass(frozen=True)
class OutputLayout:
    """The structure of outputs that are packed as float32 of shape (N, values).

    Attributes:
        names: The keys of a dict, or None for a tensor.
        shapes: Without the batch dimension.
        dtypes: Of the unpacked tensors. Floats are float32.
    """

    names: tuple[str, ...] | None = None
    shapes: tuple[tuple[int, ...], ...] = ((-1,),)
    dtypes: tuple[torch.dtype, ...] = (torch.float32,)

    @classmethod
    def pack_outputs(cls, outputs: Outputs, image_count: int) -> tuple[Tensor, Self]:
        names = tuple(outputs) if isinstance(outputs, Mapping) else None
        tensors = list_tensors(outputs)
        if any(len(x) != image_count for x in tensors):
            shapes = format_shapes(outputs if names else {"0": outputs})
            raise ModelSetupError(f"The model returns {shapes} for {image_count} images.")
        columns = [x.reshape(image_count, -1).float() for x in tensors]
        layout = cls(
            names,
            tuple(tuple(x.shape[1:]) for x in tensors),
            tuple(torch.float32 if x.is_floating_point() else x.dtype for x in tensors),
        )
        return torch.cat(columns, 1) if len(columns) > 1 else columns[0], layout

    def unpack_outputs(self, packed: Tensor) -> Outputs:
        if self.names is None:
            return packed.reshape(len(packed), *self.shapes[0]).to(self.dtypes[0])
        columns = packed.split([torch.Size(shape).numel() for shape in self.shapes], 1)
        entries = zip(self.names, columns, self.shapes, self.dtypes, strict=True)
        return {name: x.reshape(len(x), *shape).to(dtype) for name, x, shape, dtype in entries}
