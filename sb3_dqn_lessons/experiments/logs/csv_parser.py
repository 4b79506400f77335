"""Read a CSV file as a program wrote it, or as a spreadsheet saved it again."""

import csv
import io
import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

SEPARATORS = ",;\t|"
MAX_PREAMBLE_LINES = 100
COMMENT = r"#[{ ]"  # But not a spreadsheet's "#VALUE!", which replaces a number.
LITERALS = {"nan": np.nan, "true": 1.0, "false": 0.0}


@dataclass
class CsvTable:
    """The rows under one header line, as text.

    :param cells: The rows that are not empty. The index is the row's number in the file, from 1.
    :param preamble: The text above the header.
    :param last_row_is_partial: Whether the last row lacks its line end, and so may be half written.
    """

    file: Path
    cells: pd.DataFrame
    separator: str
    preamble: str
    last_row_is_partial: bool

    def find_column(self, name: str) -> str | None:
        """Return the column called ``name``, ignoring case and spacing."""
        return next((column for column in map(str, self.cells) if normalize_name(column) == normalize_name(name)), None)

    def require_column(self, name: str) -> str:
        if (column := self.find_column(name)) is None:
            raise ValueError(f"{self.file} has no column {name}. It has {', '.join(map(str, self.cells))}.")
        return column

    def check_order(self, restart_count: int, row_count: int, column: str | None) -> None:
        """Raise ``ValueError`` if ``column`` decreases too often for resumes to explain it."""
        if restart_count > max(2, row_count / 5):
            raise ValueError(
                f"The rows of {self.file} are out of order, as if a spreadsheet had sorted them. Sort them by {column}."
            )

    def parse_numbers(
        self, columns: list[str], integer_columns: Collection[str] = (), sparse: bool = False
    ) -> pd.DataFrame:
        """Return these columns as numbers, or raise an error that names the first cell that is not one.

        :param integer_columns: The columns that hold non-negative integers.
        :param sparse: Skip the rows in which the first column is empty.
        """
        cells = self.cells[list(dict.fromkeys(columns))]
        cells = cells[cells[columns[0]] != ""] if sparse else cells
        text = self._convert_decimal_commas(cells)
        numbers = text.apply(pd.to_numeric, errors="coerce").astype(float)
        is_invalid = numbers.isna()
        words = text[columns[0]][is_invalid[columns[0]]].str.strip().str.lower()
        numbers.loc[words.index, columns[0]] = words.map(LITERALS).astype(float)
        is_invalid.loc[words.index, columns[0]] = ~words.isin(list(LITERALS))
        for name in integer_columns:
            is_invalid[name] |= (numbers[name] % 1 != 0) | (numbers[name] < 0) | text[name].str.endswith(".000")
        has_last_row = len(cells) and cells.index[-1] == self.cells.index[-1]
        if self.last_row_is_partial and has_last_row and is_invalid.iloc[-1].any():
            numbers, is_invalid = numbers[:-1], is_invalid[:-1]
        if len(invalid_cells := np.argwhere(is_invalid.to_numpy())):
            row, name = cells.index[invalid_cells[0][0]], cells.columns[invalid_cells[0][1]]
            cell = cells.at[row, name]
            expected = "an integer such as 1234" if name in integer_columns else "a number such as 1234.5"
            raise ValueError(
                f"{self._format_location(row)}: column {name} {f'holds {cell!r}' if cell else 'is empty'}, "
                f"but {expected} was expected. If a spreadsheet changed it or added the row, repair that or use the "
                "original file."
            )
        return numbers

    def _convert_decimal_commas(self, cells: pd.DataFrame) -> pd.DataFrame:
        if self.separator == ",":
            return cells
        with_commas = pd.concat([cells[name][cells[name].str.contains(",", regex=False)] for name in cells])
        if with_commas.empty:
            return cells
        if with_commas.str.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+").all():
            raise ValueError(
                f"{self._format_location(with_commas.index[0])}: the comma in {with_commas.iloc[0]!r} may mark "
                "decimals or thousands. Save the file with decimal points and no thousands marks."
            )
        # Beside decimal commas, a point is a thousands mark or a mangled number.
        return cells.apply(lambda column: column.str.replace(".", "?").str.replace(",", "."))

    def _format_location(self, row: int) -> str:
        earlier = self.cells[self.cells.index < row]
        return f"{self.file}, line {row + sum(int(earlier[name].str.count(chr(10)).sum()) for name in earlier)}"


def normalize_name(name: str) -> str:
    """Return a column's name in lower case, with underscores for spaces."""
    return "_".join(name.lower().split())


def read_tables(file: Path, known_names: Collection[str]) -> list[CsvTable]:
    """Return a table for each header line. Concatenated files have several, and an empty file has none.

    :param known_names: Column names, one of which distinguishes the header from a title above it.
    """
    text = file.read_text(encoding="utf-8-sig", errors="replace").replace("\0", "\ufffd")
    first_row = 1
    if re.match(r"[-+.\de]+,\d+,[\d.e-]+[,\n]", text) and file.name.endswith("monitor.csv"):
        # With override_existing=False, Monitor writes no names.
        width = len(next(csv.reader(io.StringIO(text))))
        text, first_row = "r,l,t" + "," * (width - 3) + "\n" + text, 0
    lines = [line[0] for line in islice(re.finditer(r".*\n|.+", text), MAX_PREAMBLE_LINES)]
    if (found := _find_header(lines, {normalize_name(name) for name in known_names})) is None:
        if all(not line.strip(' "\n' + SEPARATORS) or re.match(f'"?{COMMENT}', line) for line in lines):
            return []
        raise ValueError(
            f"{file} has no line of column names with a return or a step among them. Name the column with --tag. "
            "If a spreadsheet saved the file, save it as CSV UTF-8."
        )
    header_index, separator, names = found
    preamble = "".join(lines[:header_index])
    rows = _parse_rows(file, text[len(preamble) :], separator, len(names), first_row + header_index)

    first = rows[0]
    is_comment = first.str.startswith(("#{", "# "))
    is_header = (rows[list(range(min(2, len(names))))] == rows.iloc[0, : min(2, len(names))]).all(axis=1)
    is_data = ~is_comment & ~is_header & (rows != "").any(axis=1)
    if (rows[len(names)][is_data] != "").any():
        raise ValueError(_describe_extra_cells(file))
    tables = []
    for _, part in rows.groupby(is_header.cumsum()):
        cells = part[is_data[part.index]].iloc[:, :-1].set_axis(names, axis=1)
        is_partial = not text.endswith("\n") and part.index[-1] == rows.index[-1]
        tables.append(CsvTable(file, cells.loc[:, ~cells.columns.duplicated()], separator, preamble, is_partial))
        preamble = " ".join(first[part.index][is_comment[part.index]].tail(1))
    return tables


def _find_header(lines: list[str], known_names: set[str]) -> tuple[int, str, list[str]] | None:
    """Return the index, separator and cells of the widest line that has a known name."""
    found: list[tuple[int, str, list[str]]] = []
    for i, line in enumerate(lines):
        if found and re.match(r'["\s,;|]*-?\d', line):
            break
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
            # Weights & Biases puts the run's name before each column's.
            if any(known_names & {normalize_name(cell), normalize_name(cell.rpartition(" - ")[2])} for cell in cells):
                found.append((i, separator, [cell.strip() for cell in cells]))
    return max(found, key=lambda header: (sum(map(bool, header[2])), len(header[2]), header[0]), default=None)


def _parse_rows(file: Path, text: str, separator: str, width: int, first_row: int) -> pd.DataFrame:
    """Return the cells of ``text``, with one column more than ``width`` for a separator at a line's end."""
    try:
        rows = pd.read_csv(
            io.BytesIO(text.encode()),  # a StringIO would take four bytes for each character
            sep=separator,
            names=range(width + 1),
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        if "EOF inside string" in str(error):
            raise ValueError(f"{file} ends inside a quoted cell. If the run is writing it now, try again.") from error
        raise ValueError(f"{_describe_extra_cells(file)} ({str(error).strip()})") from error
    return rows.fillna("").set_axis(rows.index + first_row)


def _describe_extra_cells(file: Path) -> str:
    return (
        f"{file} has rows with more cells than column names. If its numbers have decimal commas, save it with "
        "semicolons between the cells."
    )
