"""Describe the columns of the table that a state, a rule list or a set of cuts was fitted on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from sparkred.io.dataset import Dataset
from sparkred.io.types import get_canonical_type


@dataclass(frozen=True)
class FittedColumn:
    """What is known about one column of the fitted table.

    Attributes:
        data_type: The canonical type.
        from_text: Whether the table was a text file, in which whitespace was trimmed and tokens such as NA were null.
        unit: The unit that was removed from its numbers, such as "kg" or "". None if it was not declared numeric and
            had no unit.
        categories: The distinct non-null values of a categorical column, or None for any other column.
        has_all_categories: False if `categories` is only a subset, so that unseen values cannot be recognized.
        is_float32: Whether its numbers were float32, or None if that is unknown.
        table_name: How error messages refer to the fitted table.
    """

    data_type: pa.DataType
    from_text: bool = False
    unit: str | None = None
    categories: pa.Array | None = None
    has_all_categories: bool = True
    is_float32: bool | None = None
    table_name: str = "the training table"


type FittedSchema = Mapping[str, FittedColumn]


def build_fitted_schema(
    dataset: Dataset, column_names: Sequence[str], categories: Mapping[str, pa.Array]
) -> dict[str, FittedColumn]:
    """Describe the columns `column_names` of `dataset`. `categories` has all values of each categorical one."""
    return {
        field.name: FittedColumn(
            get_canonical_type(field.type),
            from_text=dataset.has_inferred_types,
            unit=dataset.units.get(field.name),
            categories=categories.get(field.name),
            is_float32=field.type == pa.float32(),
        )
        for field in dataset.project_schema(column_names)
    }
