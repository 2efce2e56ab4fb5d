"""The coordinate frame of an image: as its file stores it, or as displayed after EXIF rotation."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from PIL import ExifTags, Image
from torch import Tensor

from sparsegan.data.dataset import ImageSet
from sparsegan.data.geometry import Geometry, compute_geometry
from sparsegan.data.images import ImageDecodeError, open_image
from sparsegan.utils.errors import AmbiguousInputError, ConfigError, DataError

Size = tuple[int, int]  # width, height
ORIENTATIONS = ("stored", "displayed")
# The EXIF orientations that flip each axis, after those from 5 have transposed the image.
_X_FLIPS, _Y_FLIPS = (2, 3, 6, 7), (3, 4, 7, 8)


class Frame(NamedTuple):
    """The displayed `size` of an image, and the EXIF `orientation` that its annotation needs."""

    size: Size
    orientation: int = 1

    @property
    def stored_size(self) -> Size:
        return self.size[::-1] if self.orientation >= 5 else self.size

    def rotate_boxes(self, boxes: Tensor) -> Tensor:
        """Map xyxy `boxes` `(M, 4)` from the stored to the displayed frame."""
        left, top, right, bottom = (boxes[:, [1, 0, 3, 2]] if self.orientation >= 5 else boxes).T
        if self.orientation in _X_FLIPS:
            left, right = self.size[0] - right, self.size[0] - left
        if self.orientation in _Y_FLIPS:
            top, bottom = self.size[1] - bottom, self.size[1] - top
        return torch.stack([left, top, right, bottom], 1)

    def rotate_label_map(self, labels: Tensor) -> Tensor:
        """Map `labels` `(H, W)` from the stored to the displayed frame."""
        axes = [
            axis for axis, flips in enumerate((_Y_FLIPS, _X_FLIPS)) if self.orientation in flips
        ]
        return (labels.T if self.orientation >= 5 else labels).flip(axes)

    def compute_geometry(self, images: ImageSet) -> Geometry:
        return compute_geometry(images.preprocess, self.size[1], self.size[0])


def read_file_frame(image: Image.Image) -> Frame:
    """Return the frame of an image that was just opened."""
    orientation, size = image.getexif().get(ExifTags.Base.Orientation, 1), image.size
    if orientation not in range(2, 9):
        return Frame(size)
    is_transposed = orientation >= 5 and image.format != "TIFF"  # Pillow transposes a TIFF's size
    return Frame(size[::-1] if is_transposed else size, orientation)


def read_frame(images: ImageSet, index: int) -> Frame:
    """Return the frame of an image. Only the header of a JPEG file is decoded."""
    item = images.source.items[images.positions[index]]
    with open_image(item) as image:
        return Frame(image.size) if image is item else read_file_frame(image)


def resolve_frames(
    images: ImageSet,
    sizes: Sequence[Size | None],
    orientation: str | None,
    origin: object,
    upright_indices: Collection[int] = (),
) -> list[Frame | None]:
    """Return the frame of each image's annotation, or None for an unreadable image.

    Args:
        images: The annotated images.
        sizes: The image size that each annotation declares, if any.
        orientation: The value of --annotation_orientation. If None, the sizes must determine it.
        origin: The annotations' path, for error messages.
        upright_indices: The images whose annotations are known to be in the displayed frame.
    """
    if orientation not in (None, *ORIENTATIONS):
        raise ConfigError(f"annotation_orientation must be in {ORIENTATIONS}, got {orientation}.")
    frames: list[Frame | None] = [None] * len(images)
    choices: dict[int, list[str]] = {}  # the possible orientations of each rotated image
    for index, size in enumerate(sizes):
        with suppress(ImageDecodeError):
            frames[index] = frame = read_frame(images, index)
            frame_sizes = dict(zip(ORIENTATIONS, (frame.stored_size, frame.size), strict=True))
            if not (names := [name for name, x in frame_sizes.items() if size in (None, x)]):
                raise DataError(
                    f"{origin} annotates {images.get_id(index)} at the size {size}, but the image "
                    f"has {frame.size}. Use the images that were annotated."
                )
            if index in upright_indices:
                frames[index] = Frame(frame.size)
            elif frame.orientation != 1:
                choices[index] = names
    evidence = {names[0] for names in choices.values() if len(names) == 1}
    default = orientation or (evidence.pop() if len(evidence) == 1 else None)
    for index, names in choices.items():
        # Some tools write the stored size beside displayed coordinates, so the option prevails.
        choice = orientation or (names[0] if len(names) == 1 else default)
        if choice is None:
            raise AmbiguousInputError(
                f"{images.get_id(index)} has an EXIF rotation, and {origin} does not show whether "
                "its annotation includes it. Pass --annotation_orientation displayed if the "
                "annotation tool showed the image upright, and otherwise stored.",
                "annotation_orientation",
                ORIENTATIONS,
            )
        if choice == "displayed" and (rotated := frames[index]):
            frames[index] = Frame(rotated.size)
    return frames


def require_frame(frame: Frame | None) -> Frame:
    if frame is None:
        raise ImageDecodeError("its size is unknown")
    return frame
