"""Read one sheet of an Excel or OpenDocument workbook."""

import io
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from sparkred.errors import InputError, format_values
from sparkred.io.column_names import normalize_name
from sparkred.io.files import InputFile
from sparkred.io.read_spec import ReadSpec
from sparkred.io.text.excel_validation import check_sheets
from sparkred.io.text.header import MAX_HEAD_ROWS, MAX_HEAD_VALUES, detect_header
from sparkred.io.text.patterns import format_as_csv_text
from sparkred.io.text.splits import TableSplit, TextFilePlan
from sparkred.io.text.type_inference import convert_python_values
from sparkred.options.read import ReadOptions

MAX_EXACT_FLOAT_INTEGER = 2.0**53
MIN_HEAD_ROWS = 10
MAX_SHEET_NAMES_SHOWN = 12


def plan_excel_splits(file: InputFile, read_spec: ReadSpec) -> TextFilePlan | None:
    """Read the sheet of `file` that `read_spec` selects into a plan with one split. Return None if it is blank.

    Blank rows are dropped, and so are the blank columns on either side of the table.
    """
    options = read_spec.options
    rows = _read_sheet(file, options)
    row_indices = [
        index for index, row in enumerate(rows) if index >= options.skip_rows and not _has_only_blank_cells(row)
    ]
    if not row_indices:
        return None
    all_columns = list(zip(*(rows[index] for index in row_indices), strict=True))
    non_blank_column_indices = [index for index, cells in enumerate(all_columns) if not _has_only_blank_cells(cells)]
    column_slice = slice(non_blank_column_indices[0], non_blank_column_indices[-1] + 1)
    columns = all_columns[column_slice]

    head_row_count = max(MIN_HEAD_ROWS, min(MAX_HEAD_ROWS, MAX_HEAD_VALUES // len(columns)))
    head_indices = row_indices[:head_row_count]
    head_rows = [[format_as_csv_text(cell, options) for cell in rows[index][column_slice]] for index in head_indices]
    header = detect_header(
        file.name, head_rows, line_indices=head_indices, record_indices=head_indices, read_spec=read_spec
    )

    arrays = [_convert_column(cells[header.row_count :], options) for cells in columns]
    table = pa.Table.from_arrays(arrays, header.column_names)
    return TextFilePlan(file, header.column_names, TableSplit(table), unnamed_columns=header.unnamed_columns)


def _has_only_blank_cells(cells: Sequence[Any]) -> bool:
    for cell in cells:  # noqa: SIM110 (creating a generator for each row would cost as much as reading the row)
        if not isinstance(cell, str) or cell.strip():
            return False
    return True


def _read_sheet(file: InputFile, options: ReadOptions) -> list[list[Any]]:
    """Return the rows of the sheet `options.sheet` of `file`, or by default of its only visible, non-empty sheet."""
    with file.translate_read_errors(), file.open_raw() as stream:
        content = io.BytesIO(stream.read())
    try:
        workbook = CalamineWorkbook.from_filelike(content)
        if options.sheet is None:
            names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        else:
            names = [_find_sheet(file, str(options.sheet), workbook.sheet_names)]
        if zipfile.is_zipfile(content):
            with file.translate_read_errors():
                check_sheets(file.name, zipfile.ZipFile(content), names)
        sheets = (workbook.get_sheet_by_name(name, load_merged_cells=file.suffix != "ods") for name in names)
        non_empty_sheets = [sheet for sheet in sheets if sheet.height]
    except CalamineError as error:
        raise file.create_corrupt_file_error(error) from error
    if len(non_empty_sheets) > 1:
        formatted_names = format_values((sheet.name for sheet in non_empty_sheets), MAX_SHEET_NAMES_SHOWN)
        raise InputError(f"{file.name} has several sheets: {formatted_names}. Choose one with --sheet.")
    return _read_unmerged_rows(non_empty_sheets[0]) if non_empty_sheets else []


def _read_unmerged_rows(sheet: CalamineSheet) -> list[list[Any]]:
    """Return the rows of `sheet`, with the value of each merged range copied from its first row to its other rows."""
    rows = list(sheet.to_python(skip_empty_area=False))
    for (first_row, first_column), (last_row, _) in sheet.merged_cell_ranges or ():
        column_slice = slice(first_column, first_column + 1)  # a slice, because the range may lie outside the data
        for row in rows[first_row + 1 : last_row + 1]:
            row[column_slice] = rows[first_row][column_slice]
    return rows


def _find_sheet(file: InputFile, reference: str, sheet_names: Sequence[str]) -> str:
    """Return the one of `sheet_names` that `reference` denotes, by normalized name or else by 1-based position."""
    names_by_position = {str(position): name for position, name in enumerate(sheet_names, 1)}
    names_by_normalized_name = {normalize_name(name): name for name in sheet_names}
    sheet_name = (names_by_position | names_by_normalized_name).get(normalize_name(reference))
    if not sheet_name:
        raise InputError(
            f"--sheet is {reference!r}, but {file.name} has no such sheet. "
            f"Specify one of {format_values(sheet_names, MAX_SHEET_NAMES_SHOWN)}."
        )
    return sheet_name


def _convert_column(cells: Sequence[Any], options: ReadOptions) -> pa.Array:
    """Convert `cells` to an Arrow array, in which empty strings are null.

    A workbook stores every number as a float, so a column whose numbers are all integers is cast to int64.
    """
    if "" in cells:
        cells = [None if cell == "" else cell for cell in cells]
    array = convert_python_values(cells, options)
    if pa.types.is_floating(array.type):
        numbers = array.drop_null().to_numpy()
        if (np.abs(numbers) <= MAX_EXACT_FLOAT_INTEGER).all() and (numbers == np.rint(numbers)).all():
            return array.cast(pa.int64())
    return array
