"""Define the stored schema of a state: its columns, and how its first table was read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from sparkred.io.column_names import list_id_columns, normalize_name
from sparkred.io.parsing_policy import ParsingPolicy, select_parsing_policy
from sparkred.options.base import IdColumns

DEFAULT_ROW_ID_COLUMN = "_row"


def choose_row_id_column(column_names: Sequence[str]) -> str:
    """Return `_row`, with as many more leading underscores as it needs to differ from all `column_names`.

    The comparison ignores case, as Spark does.
    """
    used_names = {normalize_name(name) for name in column_names}
    row_id_column = DEFAULT_ROW_ID_COLUMN
    while row_id_column in used_names:
        row_id_column = "_" + row_id_column
    return row_id_column


@dataclass(frozen=True)
class StateSchema:
    """The stored columns, and the settings with which batches are read. The field names are part of the state format.

    Attributes:
        types: The canonical type of each stored column of the user's table, in column order.
        id_column: The column or columns that identify a row in a batch.
        label_column: The label column, or None for an unlabeled table.
        row_column: The column of row ids. These are serial numbers that sparkred assigns, and never reuses.
        unstored: The columns that were excluded or retired. Batches may still contain them.
        declared: The attribute type of each column for which the input format declared one.
        read_options: The read options that differ from their defaults.
        exact_values: False if the state was created in format 1. It selects `parsing_policy`.
        from_text: Whether the first table was a text file.
        units: The unit, such as % or kg, of each column that was converted from text to numbers.
        narrow: The columns that were float32 in the input.
    """

    types: dict[str, pa.DataType]
    id_column: IdColumns
    label_column: str | None
    row_column: str
    unstored: list[str]
    declared: dict[str, str]
    read_options: dict[str, Any]
    exact_values: bool = False
    from_text: bool = False
    units: dict[str, str] = field(default_factory=dict)
    narrow: list[str] = field(default_factory=list)

    @property
    def parsing_policy(self) -> ParsingPolicy:
        """The rules by which the stored rows were parsed. Batches must follow them, or they would not match."""
        return select_parsing_policy(self.exact_values)

    @property
    def arrow_schema(self) -> pa.Schema:
        """The schema of a segment: the user's columns, then the row ids."""
        return pa.schema({**self.types, self.row_column: pa.int64()})

    @property
    def known_columns(self) -> list[str]:
        """The stored and the unstored columns."""
        return [*self.types, *self.unstored]

    @property
    def id_column_names(self) -> list[str]:
        """`id_column` as a list."""
        return list_id_columns(self.id_column)

    @property
    def unique_columns(self) -> list[str]:
        """The id columns and the row id column, which are neither indexed nor dictionary-encoded."""
        return [*self.id_column_names, self.row_column]

    @property
    def dictionary_columns(self) -> list[str]:
        """The string columns that are written and read dictionary-encoded."""
        string_columns = [name for name, data_type in self.types.items() if data_type == pa.string()]
        return [name for name in string_columns if name not in self.id_column_names]
