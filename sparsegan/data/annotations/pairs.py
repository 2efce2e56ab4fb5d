"""The second image of each pair, whose embedding is the reference."""

from abc import abstractmethod
from pathlib import Path

from torch import Tensor

from sparsegan.data.annotations.base import Annotations, get_dataset_annotation
from sparsegan.data.classes import ClassMapping
from sparsegan.data.columns import FILE_COLUMNS
from sparsegan.data.dataset import ImageSet
from sparsegan.data.images import ImageDecodeError, decode_image
from sparsegan.data.label_files import FileResolver, extract_columns
from sparsegan.data.matching import match_names, require_matches
from sparsegan.data.names import find_column, format_truncated_list
from sparsegan.data.source import Item
from sparsegan.data.tables import SNIFF_ROW_COUNT, Row, read_table
from sparsegan.utils.errors import DataError

_PAIR_COLUMNS = ("pair", "target", "reference")


class PairedImages(Annotations):
    """Each item is a uint8 image `(C, H, W)`, preprocessed like the attacked image."""

    @abstractmethod
    def get_item(self, index: int) -> tuple[Item, object]:
        """Return the undecoded paired image, and its origin for error messages."""

    def __getitem__(self, index: int) -> Tensor:
        size = self.images.preprocess.size or self.images[index][1].shape[1:]
        item, origin = self.get_item(index)
        try:
            image = self.images.preprocess(decode_image(item, bits=self.images.source.bits))
        except ImageDecodeError as error:
            raise DataError(f"Cannot read the paired image {origin}: {error}.") from None
        if image.shape[1:] != size:
            raise DataError(
                f"The paired image {origin} has the size {tuple(image.shape[1:])}, but "
                f"{self.images.get_id(index)} has {tuple(size)}. Pass --size."
            )
        return image


class DatasetPairs(PairedImages):
    def get_item(self, index: int) -> tuple[Item, object]:
        return get_dataset_annotation(self.images, index)


class FilePairs(PairedImages):
    """A table with the attacked image in the column `file`, or the first, and then its pair.

    A paired image is a path relative to the table, or the id of an image in the data.
    """

    def __init__(self, images: ImageSet, classes: ClassMapping, path: Path) -> None:
        super().__init__(images, classes)
        self.resolver = FileResolver(path, None)
        self.source_indices = {name: index for index, name in enumerate(images.source.ids)}
        files, pairs = self._read_columns(path)
        ids, pairs_by_file = images.get_ids(), dict(zip(files, pairs, strict=True))
        matches = require_matches(ids, match_names(ids, files, path, "pair"), path, "pair")
        self.names = [pairs_by_file[name] for name in matches]
        self.locations = self._locate_pairs(path)

    def get_item(self, index: int) -> tuple[Item, object]:
        location = self.locations[self.names[index]]
        item = location if isinstance(location, Path) else self.images.source.items[location]
        return item, self.names[index]

    def _score_cell(self, cell: str) -> int:
        return 2 if cell in self.source_indices else self.resolver.score_file_name(cell)

    def _read_columns(self, path: Path) -> tuple[list[str], list[str]]:
        def score_row(row: Row) -> int:
            scores = sorted(map(self._score_cell, row.nonempty_cells))
            return scores[-2] if len(scores) > 1 else 0

        table = read_table(path, {*FILE_COLUMNS, *_PAIR_COLUMNS}, score_row, ",;\t| ")
        columns = extract_columns(table, path) if table.rows else {}
        names = [k for k, x in columns.items() if any(map(self._score_cell, x[:SNIFF_ROW_COUNT]))]
        if len(names) > 2:  # indices and flags may equal the ids of an array's images
            names = [k for k in names if not all(map(str.isdigit, columns[k]))] or names
        second = find_column(names, _PAIR_COLUMNS)
        others = [name for name in names if name != second]
        first = find_column(others, FILE_COLUMNS) or next(iter(others), None)
        others = [name for name in others if name != first]
        if not (first and (second or len(others) == 1)):
            raise DataError(
                f"{path} must have two columns of images, `file` and `pair`, got "
                f"{format_truncated_list(names) or 'none'}."
            )
        return columns[first], columns[second or others[0]]

    def _locate_pairs(self, path: Path) -> dict[str, Path | int]:
        """Return each paired image's path, or else its index in the source."""
        locations: dict[str, Path | int] = {}
        first_item, ids = self.images.source.items[0], self.images.source.ids
        directories = [*self.resolver.directories]
        if isinstance(first_item, Path):  # the directory that the ids are relative to
            directories.append(Path(str(first_item).removesuffix(ids[0])))
        for index, name in enumerate(self.names):
            matches = (self.resolver.find_matches(directory, name) for directory in directories)
            if len(files := next(filter(None, matches), [])) == 1:
                locations[name] = files[0]
            elif name in self.source_indices:
                locations[name] = self.source_indices[name]
            else:
                raise DataError(
                    f"{path} pairs {self.images.get_id(index)} with {name!r}, which matches "
                    f"{len(files) or 'no'} files beside the table or in the data."
                )
        return locations
