"""Read records from Parquet, and format them as CSV."""

from collections import Counter
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from sparsegan.runs.schema import COLUMNS, MARGIN_COLUMNS, METRIC_STATE_COLUMNS
from sparsegan.utils.errors import RunDirectoryError, reraise_as_user_error

HISTORY_COLUMNS = ["improved_at", "improved_to"]
_DETAIL_COLUMNS = [*HISTORY_COLUMNS, *METRIC_STATE_COLUMNS]  # results.csv omits them


def read_columns(path: Path, names: list[str]) -> pa.Table:
    """Return those of the columns `names` that the file has."""
    description = f"Cannot read {path}"
    with reraise_as_user_error(description, "", RunDirectoryError), pq.ParquetFile(path) as file:
        stored_names = [name for name in names if name in file.schema_arrow.names]
        return file.read(stored_names, use_threads=False)


def read_table(path: Path) -> pd.DataFrame:
    """Return the records without their flags and perturbations."""
    return _convert_to_pandas(read_columns(path, [*COLUMNS, *MARGIN_COLUMNS, *_DETAIL_COLUMNS]))


def read_history(path: Path) -> pd.DataFrame:
    """Return the improvement histories and the metric states, if the file has them."""
    return _convert_to_pandas(read_columns(path, _DETAIL_COLUMNS))


def _convert_to_pandas(table: pa.Table) -> pd.DataFrame:
    def get_dtype(arrow_type: pa.DataType) -> pd.api.extensions.ExtensionDtype | None:
        if pa.types.is_list(arrow_type):
            return pd.ArrowDtype(arrow_type)
        return pd.Int64Dtype() if arrow_type == pa.int64() else None

    return table.to_pandas(types_mapper=get_dtype)


def drop_history(table: pd.DataFrame) -> pd.DataFrame:
    """Return the table without its list columns, as results.csv has it."""
    return table.drop(columns=_DETAIL_COLUMNS, errors="ignore")


def count_flags(path: Path) -> Counter[str]:
    """Return the number of images that have each flag."""
    rows = read_columns(path, ["flags"])["flags"].to_pylist()
    return Counter(flag for flags in rows for flag in flags or ())


def to_csv(table: pd.DataFrame) -> str:
    """Return CSV text, with the strings escaped that a spreadsheet would evaluate as formulas."""
    escaped = drop_history(table).replace(r"^([=+\-@\t\r'])", r"'\1", regex=True)
    return escaped.to_csv(index=False, float_format="%.6g", lineterminator="\n")
