"""The completed batches of an unfinished run. Each is one atomically written Parquet file."""

import logging
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from sparsegan.runs.schema import CRITERION_SCHEMA, SCHEMA
from sparsegan.utils.errors import RunDirectoryError
from sparsegan.utils.files import write_atomically

log = logging.getLogger("sparsegan")


class ResultShards:
    def __init__(self, run_directory: Path) -> None:
        self.directory = run_directory / "parts"

    def get_path(self, shard_index: int) -> Path:
        return self.directory / f"{shard_index}.parquet"

    def list_completed(self) -> set[int]:
        return {int(path.stem) for path in self.directory.glob("*.parquet") if path.stem.isdigit()}

    def write(self, shard_index: int, table: pa.Table) -> None:
        with write_atomically(self.get_path(shard_index)) as temporary_path:
            pq.write_table(table, temporary_path, write_page_checksum=True)

    def remove_corrupt(self, batch_size: int, image_count: int) -> set[int]:
        """Delete the unreadable or incomplete shards, and return the indices of the others."""
        for shard_index in sorted(self.list_completed()):
            path, start = self.get_path(shard_index), shard_index * batch_size
            if not self._is_valid(path, range(image_count)[start : start + batch_size]):
                log.warning("%s is corrupt, so its images are attacked again.", path)
                path.unlink()
        return self.list_completed()

    def _is_valid(self, path: Path, image_indices: range) -> bool:
        try:
            with pq.ParquetFile(path, page_checksum_verification=True) as shard:
                table = shard.read(use_threads=False)
        except pa.ArrowException, OSError, ValueError:
            return False
        return (
            table.schema.names in (SCHEMA.names, CRITERION_SCHEMA.names)
            and table["index"].to_pylist() == list(image_indices)
            and all((self.directory.parent / x).is_file() for x in table["file"].to_pylist() if x)
        )

    def merge(self, shard_count: int, path: Path) -> None:
        """Concatenate the shards into `path`, with one of them in memory at a time."""
        if missing_count := shard_count - len(self.list_completed()):
            raise RunDirectoryError(
                f"{missing_count} batches are missing. All nodes must share the --out directory."
            )
        schema = pq.read_schema(self.get_path(0))
        with write_atomically(path) as temporary, pq.ParquetWriter(temporary, schema) as writer:
            for shard_index in range(shard_count):
                with pq.ParquetFile(self.get_path(shard_index)) as shard:
                    writer.write_table(shard.read(use_threads=False))

    def remove(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)
