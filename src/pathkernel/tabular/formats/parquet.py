"""Parquet: one file, or a folder of parts."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
from pyarrow import compute, dataset, parquet

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.formats.grid import Changes, Grid, check_cells, column_names
from pathkernel.tabular.style import Style

PARQUET_SUFFIXES = (".parquet", ".pq")
FIRST_ROW = 2


def open_parts(path: Path) -> Any:
    if path.is_file():
        return dataset.dataset(path, format="parquet")
    return dataset.dataset(path, format="parquet", partitioning="hive", exclude_invalid_files=True)


def leaves(name: str, column: Any, whole: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The fields of a nested column, under dotted names. Columns that are wanted ``whole`` stay so."""
    if not pa.types.is_struct(column.type) or name in whole:
        yield name, column
        return
    for field, inner in zip(column.type, column.flatten(), strict=True):
        yield from leaves(f"{name}.{field.name}", inner, whole)


@dataclass(frozen=True, kw_only=True)
class ParquetGrid(Grid):
    @classmethod
    def read(cls, path: Path, wanted: Collection[str], style: Style) -> "ParquetGrid":
        parts = open_parts(path)
        check_cells(parts.count_rows(), len(parts.schema))
        table = parts.to_table()
        columns: dict[str, Any] = {}
        for name in table.column_names:
            if name != "__index_level_0__":
                columns.update(leaves(name, table[name], wanted))
        cells = pa.table(columns).to_pandas(integer_object_nulls=True)
        cells = cells.set_axis(cells.index + FIRST_ROW).set_axis(column_names(columns, path), axis=1)
        return cls(path=path, cells=cells)

    def write(self, changes: Changes, out: Path) -> None:
        parts = open_parts(self.path)
        table = parts.to_table()
        names = dict(zip(column_names(table.column_names, self.path), table.column_names, strict=True))
        if changes.cells and changes.column not in names:
            raise PathKernelError(f"{changes.column!r} is nested in another column. Make it a column of its own.")
        if changes.cells:
            table = with_cells(table, names[changes.column], changes.cells)
        numbers = np.arange(table.num_rows) + FIRST_ROW
        table = table.filter(~np.isin(numbers, list(changes.dropped)))
        if self.path.is_file():
            parquet.write_table(table, out)
            return
        own = next(parts.get_fragments()).physical_schema.names
        partitions = [name for name in table.column_names if name not in own]
        parquet.write_to_dataset(
            table, out, partitions or None, basename_template="part-{i}.parquet", use_threads=False
        )


def with_cells(table: Any, name: str, cells: Mapping[int, Any]) -> Any:
    values = table[name].to_pylist()
    for number, cell in cells.items():
        values[number - FIRST_ROW] = cell
    field = table.field(name)
    stored = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    try:
        column = pa.array(values).cast(stored)
    except pa.ArrowException as error:
        raise PathKernelError(f"Column {name!r} holds {stored} ({error}). Give new labels of that type.") from None
    if pa.types.is_dictionary(field.type):
        column = recoded(table[name].combine_chunks(), column)
    return table.set_column(table.column_names.index(name), field, column)


def recoded(old: Any, values: Any) -> Any:
    """``values`` as a categorical column like ``old``, whose categories keep their order."""
    categories = pa.concat_arrays([old.dictionary, values]).drop_null().unique()
    codes = compute.index_in(values, categories).cast(old.type.index_type)
    return pa.DictionaryArray.from_arrays(codes, categories, ordered=old.type.ordered)
