"""The only use of W&B's private API."""

from pkgutil import resolve_name
from typing import Any

ANY_TYPE = "wandb.sdk.data_types._dtypes:AnyType"


def resolve_any_type() -> Any:
    """Return the column type that disables W&B's slow per-cell type inference, if it exists."""
    try:
        return resolve_name(ANY_TYPE)
    except ImportError, AttributeError:
        return None


def build_table(columns: list[Any], rows: list[list[Any]]) -> Any:
    """Return a wandb.Table of scalars, without W&B's type check of each row if possible."""
    import wandb

    if (column_type := resolve_any_type()) is None:
        return wandb.Table(columns, rows)
    table = wandb.Table(columns, dtype=column_type)
    table.data.extend(rows)
    return table
