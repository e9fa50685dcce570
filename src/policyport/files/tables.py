"""Reading a log as named arrays: from .npz, Parquet, or CSV, whose dialect DuckDB finds."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.trace import Arrays
from policyport.extras import require
from policyport.files.arrays import read_arrays
from policyport.files.reading import check_file, head

_MOST_TITLE_ROWS = 50
_NUMBER = re.compile(r"\W?[\d.,]+([eE][-+]?\d+)?")
_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
# Asked apart, since with padding DuckDB would split decimal commas in order to get more columns.
_DELIMITER = (
    "SELECT Delimiter FROM sniff_csv(?, ignore_errors = true, all_varchar = true, strict_mode = false)"
)
# Commas and typeset minus signs, the character 8722, are as spreadsheets write numbers.
_MACROS = r"""
CREATE MACRO cell(x) AS nullif(lower(trim(x)), '');
CREATE MACRO number(x) AS coalesce(try_cast(x AS DOUBLE), CASE
    WHEN cell(x) IN ('true', 'false') THEN (cell(x) = 'true')::DOUBLE
    WHEN coalesce(cell(x), 'na') IN ('na', 'n/a', '#n/a', 'null', 'none') THEN 'nan'::DOUBLE
    ELSE try_cast(translate(cell(x), ',' || chr(8722), '.-') AS DOUBLE) END);
CREATE MACRO may_group_thousands(x) AS regexp_full_match(trim(x), '-?[1-9]\d{0,2},\d{3}');
"""


@dataclass(frozen=True)
class Table:
    path: Path
    arrays: Arrays  # with a row for each step
    texts: dict[str, str] = field(default_factory=dict)  # of each other column: a cell that is no number
    may_be_cut: bool = False  # in its last number, since no line end follows that

    @property
    def names(self) -> list[str]:
        return [*self.arrays, *self.texts]

    def numbers(self, name: str) -> np.ndarray:
        if name in self.texts:
            raise InputError(
                f"The column {name} of {self.path} holds {self.texts[name][:40]!r}, which is not plainly a "
                "number. Write numbers like 1234.5, and nothing or NaN where there is none."
            )
        return self.arrays[name]


def is_npz(path: Path) -> bool:
    check_file(path)
    return path.suffix.lower() == ".npz" or head(path).startswith(b"PK")


def read_table(path: Path) -> Table:
    if is_npz(path):
        return _sorted_out(path, read_arrays(path))
    duckdb, pattern = require("duckdb", "logs"), glob.escape(str(path.absolute()))
    fix = "Save it as .npz, as Parquet, or as CSV in UTF-8 with a row of names."
    with (
        as_input_error(f"{path} cannot be read as a table", fix),
        duckdb.connect(config=_OFFLINE) as database,
    ):
        if head(path).startswith(b"PAR1"):
            columns = database.read_parquet(pattern, hive_partitioning=False).fetchnumpy()
            return _sorted_out(path, {name: _plain(column) for name, column in columns.items()})
        # A robot that loses power leaves a short last row, which the padding fills.
        options = {"header": False, "all_varchar": True, "null_padding": True, "hive_partitioning": False}
        database.execute(_MACROS)
        ((options["sep"],),) = database.execute(_DELIMITER, [pattern]).fetchall()
        return _from_text(path, database.read_csv(pattern, strict_mode=False, **options))


def _plain(column: np.ndarray) -> np.ndarray:
    """Stack a column of lists, and put NaN where a number is missing."""
    if column.dtype == object and len(column) and isinstance(column[0], np.ndarray):
        return np.stack([_plain(row) for row in column])
    has_gaps = np.ma.is_masked(column) and column.dtype.kind in "fiub"
    return np.ma.filled(column.astype(float), np.nan) if has_gaps else np.asarray(column)


def _sorted_out(path: Path, arrays: Arrays) -> Table:
    numeric = {name: x for name, x in arrays.items() if x.dtype.kind in "fiub"}
    return Table(path, numeric, {k: str(x.flat[0]) for k, x in arrays.items() if k not in numeric and x.size})


def _from_text(path: Path, cells: Any) -> Table:
    above, names = _header(path, cells.limit(_MOST_TITLE_ROWS).fetchall())
    columns = {column: name for column, name in zip(cells.columns, names, strict=True) if name}
    rows = cells.limit(2**62, above).filter(f"trim(concat({', '.join(columns)})) <> ''")
    numbers, texts = rows.select(_each(columns, "try_cast({x} AS DOUBLE)")).fetchnumpy(), {}
    if odd := [column for column in columns if np.ma.is_masked(numbers[column])]:
        numbers |= rows.select(_each(odd, "number({x})")).fetchnumpy()
        texts = _texts(rows, odd)
    arrays = {name: _plain(numbers[column]) for column, name in columns.items() if column not in texts}
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        is_cut = file.read() not in b"\r\n"
    if is_cut and arrays and np.isnan(list(arrays.values())[-1][-1]):  # before its last cell
        arrays, is_cut = {name: x[:-1] for name, x in arrays.items()}, False
    return Table(path, arrays, {columns[column]: text for column, text in texts.items()}, is_cut)


def _each(columns: Iterable[str], expression: str) -> str:
    return ", ".join(f"{expression.format(x=column)} AS {column}" for column in columns)


def _texts(rows: Any, columns: Sequence[str]) -> dict[str, str]:
    """Find a cell that is no number in each column. 1,234 is one only if others show decimal commas."""
    doubts = "first({x}) FILTER (number({x}) IS NULL), first({x}) FILTER (may_group_thousands({x}))"
    proof = "bool_or(contains({x}, ',') AND NOT may_group_thousands({x}) AND number({x}) IS NOT NULL)"
    (found,) = rows.aggregate(_each(columns, f"list_value({doubts}, {proof}::VARCHAR)")).fetchall()
    has_decimal_commas = any(is_shown == "true" for *_, is_shown in found)
    texts = (word or (None if has_decimal_commas else ambiguous) for word, ambiguous, _ in found)
    return {column: text for column, text in zip(columns, texts, strict=True) if text}


def _header(path: Path, top: Sequence[Sequence[str | None]]) -> tuple[int, Sequence[str]]:
    """Find the row of names: the fullest above the numbers. Also gives how many rows lie above those."""
    words = [[(cell or "").strip(" #\t") for cell in row] for row in top]
    is_data = [2 * sum(bool(_NUMBER.fullmatch(x)) for x in row) > sum(map(bool, row)) for row in words]
    above = is_data.index(True) if any(is_data) else 0
    if not above:
        raise InputError(
            f"{path} has no row of names with rows of numbers under it. Name each column, as in obs[0], and "
            "put commas, semicolons or tabs between the cells."
        )
    names = max(words[:above], key=lambda row: len({*row} - {""}))
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]}. Rename or remove one.")
    return above, names
