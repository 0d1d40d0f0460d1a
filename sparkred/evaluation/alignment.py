"""Give the input table and the table of --test one schema, so that they can be encoded with one profile."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import override

import pyarrow as pa

from sparkred.conformance.conformer import conform_dataset
from sparkred.conformance.schema import build_fitted_schema
from sparkred.errors import InputError, format_values
from sparkred.io.column_names import find_column
from sparkred.io.dataset import Dataset, DerivedPartition
from sparkred.io.types import to_canonical_array
from sparkred.preprocessing.profile import Profile


@dataclass(frozen=True)
class _AlignedPartition(DerivedPartition):
    """A partition whose columns are renamed, and widened to `types`, such as int64 to float64."""

    parent_names: Mapping[str, str]  # by new name
    types: Mapping[str, pa.DataType]  # by new name

    @override
    def read(self, columns: Sequence[str]) -> pa.Table:
        table = self.parent.read([self.parent_names[name] for name in columns])
        arrays = {name: to_canonical_array(table[self.parent_names[name]]) for name in columns}
        return pa.table({name: array.cast(self.types[name], safe=False) for name, array in arrays.items()})


def _find_test_columns(test_dataset: Dataset, column_names: Sequence[str], input_name: str) -> dict[str, str]:
    """Return the name in `test_dataset` of each of `column_names`, which are columns of the table `input_name`."""
    test_names = {}
    for name in column_names:
        with suppress(InputError):
            test_names[name] = find_column(name, test_dataset.schema.names, "--test", by_position=False)
    missing_columns = [name for name in column_names if name not in test_names]
    if missing_columns:
        raise InputError(
            f"--test lacks the columns {format_values(missing_columns)}. Pass a table with all columns of {input_name}."
        )
    return test_names


def align_tables(
    dataset: Dataset, test_dataset: Dataset, column_names: Sequence[str], profile: Profile
) -> tuple[Dataset, Dataset]:
    """Return views of `dataset` and `test_dataset` in which each of `column_names` has one name, type and meaning.

    `test_dataset` is conformed to `dataset` and its `profile`. Where it has a wider type, both views get that type.

    Raises:
        InputError: `test_dataset` lacks a column, or has no rows.
    """
    test_names = _find_test_columns(test_dataset, column_names, dataset.name)
    if not test_dataset.row_count:
        raise InputError(f"There are no rows in {test_dataset.name}. Set --test to a table with labeled rows.")
    categories = dict(profile.categories)
    if not profile.is_regression_target:
        categories[str(profile.label)] = profile.classes
    fitted_schema = build_fitted_schema(dataset, column_names, categories)
    test_dataset = conform_dataset(test_dataset, fitted_schema, test_dataset.read_options)

    types = {name: test_dataset.schema.field(test_name).type for name, test_name in test_names.items()}
    input_names = {name: name for name in column_names}
    input_partitions = [_AlignedPartition(partition, input_names, types) for partition in dataset.partitions]
    test_partitions = [_AlignedPartition(partition, test_names, types) for partition in test_dataset.partitions]
    # The input table keeps all its columns in its schema, because options may refer to a column by position.
    input_schema = pa.schema((column.name, types.get(column.name, column.type)) for column in dataset.schema)
    return (
        replace(dataset, partitions=input_partitions, schema=input_schema),
        replace(test_dataset, partitions=test_partitions, schema=pa.schema(types)),
    )
