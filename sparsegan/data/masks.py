"""Read region masks: one file for all images, or a directory with one file per image."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from sparsegan.data.dataset import ImageSet
from sparsegan.data.directories import list_files
from sparsegan.data.images import ImageDecodeError, decode_image, has_image_suffix, to_pil_image
from sparsegan.data.matching import match_names, require_matches
from sparsegan.data.preprocess import to_uint8_tensor
from sparsegan.data.source import Source
from sparsegan.utils.errors import DataError


class Masks:
    """Bright pixels may be perturbed. A mask has its image's size, before or after resizing."""

    def __init__(self, path: Path, images: ImageSet) -> None:
        if not path.exists():
            raise DataError(f"There is no mask at {path}.")
        self.images = images
        self.paths = [path] * len(images) if path.is_file() else self._find_paths(path)

    def _find_paths(self, directory: Path) -> list[Path]:
        """Match each image's id, or else its file name, with or without the suffix."""
        ids, names = self.images.get_ids(), filter(has_image_suffix, list_files(directory)[0])
        matches = match_names(ids, names, directory, "mask")
        return [directory / name for name in require_matches(ids, matches, directory, "mask")]

    def read_mask(self, index: int, shape: torch.Size) -> Tensor:
        """Return a bool tensor `(H, W)` for the preprocessed image of `shape` `(C, H, W)`."""
        path = self.paths[index]
        try:
            image = decode_image(path, "black").convert("L")
        except ImageDecodeError as error:
            raise DataError(f"Cannot read the mask {path}: {error}") from None
        values = to_uint8_tensor(image)[0]
        mask = values > values.max() // 2  # handles masks of 0 and 1, and JPEG artifacts
        if mask.shape == shape[1:]:
            return mask
        if image.size != (size := self.images.decode_image(index).size):
            image_id = self.images.get_id(index)
            raise DataError(f"The mask {path} has size {image.size}, but {image_id} has {size}.")
        preprocess = replace(self.images.preprocess, interpolation="nearest")
        # Subtracting the result for a black image excludes any padding that is added.
        white, black = (preprocess(to_pil_image(x * mask[None].byte())).int() for x in (255, 0))
        return (white - black).amax(0) > 127

    def compute_digest(self) -> str:
        paths = list(dict.fromkeys(self.paths))
        source = Source([""] * len(paths), paths)
        return ImageSet(source, range(len(paths)), self.images.preprocess).compute_digest()
