"""Parquet and Arrow, as the plain values that JSON has."""

import base64
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from umbel.errors import OptionError
from umbel.jobs.reading.rows import Cells, RowData, Unreadable, checked

_BATCH_ROWS = 1024
_DAMAGE = (pa.ArrowException, OSError, ValueError, OverflowError)


def parquet_rows(path: Path) -> Iterator[RowData]:
    try:
        # Without these, a whole row group is read at once, and that may be the whole file.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for name, count in Counter(file.schema_arrow.names).items():
                if count > 1:
                    raise OptionError(f"{path} has {count} columns named {name!r}. Rename them.")
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                yield from arrow_rows(batch)
    except OptionError:
        raise
    except _DAMAGE as error:
        raise OptionError(f"{path} is cut off or is not Parquet ({error}). Get it again.") from None


def arrow_rows(batch: pa.RecordBatch | pa.Table) -> list[RowData]:
    try:
        rows = batch.to_pylist(maps_as_pydicts="strict")
    except (*_DAMAGE, KeyError, TypeError) as error:  # such as a date past the year 9999
        if len(batch) == 1:
            return [Unreadable(f"The row has a value that cannot be read ({error}). Repair it.")]
        return [row for index in range(len(batch)) for row in arrow_rows(batch.slice(index, 1))]
    return [checked(Cells(_plain(row)), "The row") for row in rows]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):  # some writers keep text so
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    if value is None or isinstance(value, str | int | float):
        return value
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
