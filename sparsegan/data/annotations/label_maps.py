"""Label maps for segmentation: a class index per pixel, from image files or a user's Dataset."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from sparsegan.data.annotations.base import (
    IGNORE_INDEX,
    Annotations,
    convert_to_tensor,
    get_dataset_annotation,
)
from sparsegan.data.annotations.frames import (
    Frame,
    read_file_frame,
    read_frame,
    require_frame,
    resolve_frames,
)
from sparsegan.data.classes import ClassMapping
from sparsegan.data.dataset import ImageSet
from sparsegan.data.directories import list_files
from sparsegan.data.images import ImageDecodeError, has_image_suffix, open_image
from sparsegan.data.matching import match_names, require_matches
from sparsegan.utils.errors import DataError


class LabelMaps(Annotations):
    """Each item is int64 `(H, W)`, with `IGNORE_INDEX` for ignored pixels and for padding.

    Args:
        ignore_index: A stored value that is ignored in addition to 255.
    """

    def __init__(self, images: ImageSet, classes: ClassMapping, ignore_index: int | None) -> None:
        super().__init__(images, classes)
        self.class_count, self.offset = classes.count, classes.offset
        self.ignored_values = {IGNORE_INDEX, IGNORE_INDEX if ignore_index is None else ignore_index}

    def transform_labels(self, values: Tensor, frame: Frame, origin: object) -> Tensor:
        """Convert the stored `values` to class indices, and apply the image's preprocessing."""
        if (size := (values.shape[1], values.shape[0])) != frame.stored_size:
            raise DataError(f"{origin} has the size {size}, but its image has {frame.stored_size}.")
        labels = values + self.offset
        # A negative offset ignores the lowest values, such as ADE20K's 0.
        is_ignored = torch.isin(values, torch.tensor([*self.ignored_values]))
        is_ignored |= (labels < 0) & (values >= 0)
        if len(invalid := values[~is_ignored & ((labels < 0) | (labels >= self.class_count))]):
            raise DataError(
                f"{origin} has the value {int(invalid.max())}, but the model has "
                f"{self.class_count} classes. Pass --criterion.ignore_index to ignore a value, or "
                "--label_offset to shift all values."
            )
        labels = frame.rotate_label_map(labels.masked_fill(is_ignored, IGNORE_INDEX))
        return frame.compute_geometry(self.images).transform_label_map(labels, IGNORE_INDEX)

    def read_values(self, image: Image.Image, origin: object) -> Tensor:
        """Return the gray values `(H, W)` of `image`, or the indices into its color palette."""
        values = np.atleast_3d(np.asarray(image)).astype(np.int64)
        if image.mode in ("P", "PA"):
            # PNG optimizers store a gray image with a palette, whose order is arbitrary.
            palette = np.array(image.getpalette()).reshape(-1, 3)
            grays = palette[:, 0].take(values[..., :1], mode="clip")
            is_valid = np.isin(grays, [*self.ignored_values]) | (
                grays < self.class_count - self.offset
            )
            values = grays if (palette == palette[:, :1]).all() and is_valid.all() else values
        elif image.mode == "F" or (values.shape[2] > 2 and np.ptp(values[..., :3], axis=2).any()):
            raise DataError(
                f"{origin} has colors or floats (mode {image.mode}), not class indices. Save label "
                "maps as gray or palette PNG."
            )
        return torch.from_numpy(values[..., 0])


class FileLabelMaps(LabelMaps):
    """The label maps in `directory`, each named after its image."""

    def __init__(
        self,
        images: ImageSet,
        classes: ClassMapping,
        ignore_index: int | None,
        directory: Path,
        orientation: str | None,
    ) -> None:
        super().__init__(images, classes, ignore_index)
        ids, names = images.get_ids(), filter(has_image_suffix, list_files(directory)[0])
        matches = match_names(ids, names, directory, "label map", allow_role_suffix=True)
        self.paths = [directory / x for x in require_matches(ids, matches, directory, "label map")]
        own_frames = []
        for index, path in enumerate(self.paths):
            item = images.source.items[images.positions[index]]
            if isinstance(item, Path) and item.resolve() == path.resolve():
                raise DataError(
                    f"{path} is the image itself. Keep label maps in another directory."
                )
            with _open_label_map(path) as image:
                own_frames.append(read_file_frame(image))
        # A map with an EXIF rotation of its own is displayed like its image.
        sizes = [frame.size if frame.orientation == 1 else None for frame in own_frames]
        upright = {index for index, size in enumerate(sizes) if size is None}
        self.frames = resolve_frames(images, sizes, orientation, directory, upright)
        self.is_binary = self.class_count == 2 and not self.offset and self._has_only_0_and_255()
        if self.is_binary:
            warning = "The label maps have only the values 0 and 255, so 255 is read as class 1."
            images.source.warnings.append(warning)

    def __getitem__(self, index: int) -> Tensor:
        frame, values = require_frame(self.frames[index]), self._read_file(self.paths[index])
        values = values.clamp(max=1) if self.is_binary else values
        return self.transform_labels(values, frame, self.paths[index])

    def _read_file(self, path: Path) -> Tensor:
        with _open_label_map(path) as image:
            if image.format in ("JPEG", "MPO"):
                raise ValueError("JPEG compression alters class indices; use PNG")
            upright = ImageOps.exif_transpose(image)
        return self.read_values(upright, path)

    def _has_only_0_and_255(self) -> bool:
        values = set[int]()
        for path in self.paths:
            values.update(self._read_file(path).unique().tolist())
            if not values <= {0, 255}:
                return False
        return 255 in values


class DatasetLabelMaps(LabelMaps):
    """The label maps in a user's Dataset: PIL images, or integers `(H, W)` or `(1, H, W)`."""

    def __getitem__(self, index: int) -> Tensor:
        target, origin = get_dataset_annotation(self.images, index)
        expected = "a label map of H x W class indices"
        if isinstance(target, Image.Image):
            values = self.read_values(target, origin)
        else:
            values = convert_to_tensor(target, origin, expected)
        values = values[0] if values.ndim == 3 and len(values) == 1 else values
        if values.ndim != 2 or (values != values.long()).any():
            raise DataError(f"{origin}: expected {expected}, got {values.dtype} {[*values.shape]}.")
        return self.transform_labels(values.long(), read_frame(self.images, index), origin)


@contextmanager
def _open_label_map(path: Path) -> Iterator[Image.Image]:
    try:
        with open_image(path) as image:
            yield image
    except ImageDecodeError as error:
        raise DataError(f"Cannot read the label map {path}: {error}.") from None
