"""Shared parts of the scikit-learn and pyspark.ml estimators: their options, and an in-memory training table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.conformance.schema import FittedColumn, FittedSchema
from sparkred.engine.base import Engine
from sparkred.engine.local import ThreadEngine
from sparkred.errors import InputError
from sparkred.io.casts import cast_or_promote, promote_array
from sparkred.io.dataset import Dataset, create_dataset
from sparkred.io.sparse import collect_columns
from sparkred.io.types import STRING, ArrowColumn, decode_sparse_column, is_sparse_type, to_canonical_array
from sparkred.model.costs import CostMapping, read_costs
from sparkred.options.methods import DEFAULT_METHOD, REDUCT_METHODS, SELECT_METHOD, get_default_method
from sparkred.options.model import ReduceOptions, SelectOptions
from sparkred.options.read import ReadOptions
from sparkred.preprocessing.change_set import ChangeSet
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.state.metadata.schema import choose_row_id_column

ADAPTER_METHODS = (*REDUCT_METHODS, SELECT_METHOD)


def build_method_options(method: str | None, parameters: Mapping[str, Any]) -> ReduceOptions | SelectOptions:
    """Build the options of `method` from an estimator's `parameters`. A value of None means the default.

    Raises:
        InputError: If `method` is unknown, or a parameter is set that has no effect with it.
    """
    if method is None:
        method = get_default_method(parameters.get("costs") is not None)
    if method not in ADAPTER_METHODS:
        raise InputError(f"method must be one of {', '.join(ADAPTER_METHODS)}, got {method!r}.")
    keywords = {name: value for name, value in parameters.items() if value is not None}
    options: ReduceOptions | SelectOptions
    if method == SELECT_METHOD:
        options = SelectOptions.pop_from_keywords(keywords)
        alternative_method = DEFAULT_METHOD
    else:
        keywords["method"] = method
        options = ReduceOptions.pop_from_keywords(keywords)
        alternative_method = SELECT_METHOD
    if keywords:  # the options did not consume these
        raise InputError(
            f"`{min(keywords)}` does not apply to method={method!r}. Omit it, or use method={alternative_method!r}."
        )
    options.reject_inapplicable_options()
    if isinstance(options, ReduceOptions):
        options.reject_options_if_set(options.iter_inapplicable_search_options())
    return options


def read_adapter_costs(costs: Any, column_names: Sequence[str]) -> CostMapping | None:
    """Read an estimator's parameter `costs` in this process, and validate it against `column_names`."""
    with ThreadEngine(threads=1) as engine:
        return read_costs(costs, column_names, engine, ReadOptions())


@dataclass(frozen=True)
class TrainingTable:
    """The append-only table of rows that `partial_fit` has received. It replaces a state, and needs no files.

    Attributes:
        columns: The values of each column, in a canonical Arrow type or sparse.
        declared_types: `categorical` or `numeric`, for each column whose input dtype declares one of them.
        units: The `Dataset.units` of the first batch.
        read_options: The options with which the first batch was read, including the inferred ones.
    """

    columns: dict[str, pa.Array]
    declared_types: dict[str, str]
    units: Mapping[str, str]
    read_options: ReadOptions

    @classmethod
    def from_dataset(cls, dataset: Dataset, roles: ColumnRoles) -> Self:
        """Copy the columns of `dataset` that `roles` requires."""
        # `concat_arrays` copies. Arrow shares memory with NumPy, and the caller may reuse its array for the next batch.
        columns = {
            name: pa.concat_arrays(column.chunks if is_sparse_type(column.type) else [to_canonical_array(column)])
            for name, column in collect_columns(dataset, roles.required_columns).items()
        }
        return cls(columns, dataset.declared_types, dataset.units, dataset.read_options)

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return len(next(iter(self.columns.values())))

    def to_dataset(self, engine: Engine, start: int = 0, stop: int | None = None) -> Dataset:
        """Return the rows from `start` to `stop`, with their row ids as an additional last column."""
        row_id_column = choose_row_id_column(list(self.columns))
        table = pa.table(self.columns | {row_id_column: np.arange(self.row_count)})
        dataset = create_dataset("the table", table[start:stop], engine)
        return replace(dataset, declared_types=self.declared_types)

    def build_change_set(self, retained_row_count: int, engine: Engine) -> ChangeSet[Dataset]:
        """Build the change set that retains the first `retained_row_count` rows, and adds the others."""
        retained = self.to_dataset(engine, 0, retained_row_count)
        removed = self.to_dataset(engine, 0, 0)
        added = self.to_dataset(engine, retained_row_count)
        return ChangeSet(retained, removed, added)

    def build_fitted_schema(self) -> FittedSchema:
        """Describe the dense columns that have values, so that a later batch can be read and conformed like them."""
        return {
            name: FittedColumn(
                values.type,
                from_text=False,
                unit=self.units.get(name),
                categories=values.unique().drop_null() if values.type == STRING else None,
            )
            for name, values in self.columns.items()
            if values.null_count < len(values) and not is_sparse_type(values.type)
        }

    def concat_batch(self, batch: TrainingTable) -> TrainingTable:
        """Return this table followed by the rows of `batch`, with column types promoted where necessary."""
        columns = {}
        for name, column in self.columns.items():
            if column.type == batch.columns[name].type:  # so a sparse column is not decoded
                columns[name] = pa.concat_arrays([column, batch.columns[name]])
                continue
            stored_values = to_canonical_array(decode_sparse_column(column))
            new_values = to_canonical_array(decode_sparse_column(batch.columns[name]))
            is_all_null = stored_values.null_count == len(stored_values)
            data_type = new_values.type if is_all_null else stored_values.type
            new_values = cast_or_promote(new_values, data_type, name, "this batch")
            values = pa.concat_arrays([promote_array(stored_values, new_values.type, name), new_values])
            is_sparse = is_sparse_type(column.type) or is_sparse_type(batch.columns[name].type)
            columns[name] = pc.run_end_encode(values, run_end_type=pa.int64()) if is_sparse else values
        return replace(self, columns=columns)

    def with_columns(self, columns: Mapping[str, ArrowColumn]) -> TrainingTable:
        """Return this table with `columns` instead of its columns of the same names."""
        return replace(self, columns=self.columns | {name: to_canonical_array(columns[name]) for name in columns})
