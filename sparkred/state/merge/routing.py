"""Cast the rows of a batch to the stored types, and shuffle them by the segment that contains their id."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.engine.shuffle import ShuffleWriter, send_rows
from sparkred.errors import ErrorCollector
from sparkred.io.casts import promote_array
from sparkred.io.dataset import Partition, compute_max_partition_rows
from sparkred.io.types import get_canonical_type, to_canonical_array
from sparkred.state.merge.batch import Batch, ShuffleBlocks
from sparkred.state.merge.id_join import JoinTarget
from sparkred.state.merge.partition_join import ROW_INDEX_COLUMN, SKIPPED_ROW_ID, JoinResult
from sparkred.state.merge.schema_resolution import SchemaMapping, cast_to_stored_type
from sparkred.state.merge.stored_categories import find_first_occurrences
from sparkred.state.metadata.schema import StateSchema

MAX_INT8_DICTIONARY_SIZE = 127


@dataclass(frozen=True)
class RoutedRows:
    """The rows of one input table in the stored types, each with the row id that the join assigned to it.

    Attributes:
        partitions_by_segment: The rows, by the index of the stored segment that contains their row id. Rows with new
            ids have the indices after the last segment.
        row_count: The number of routed rows, which excludes skipped rows.
        promoted_types: The wider type of each column whose values do not fit its stored type.
        non_null_counts: The number of non-null values in each column.
        first_occurrences: For each categorical column, its values as `find_first_occurrences` returns them.
    """

    partitions_by_segment: ShuffleBlocks = field(default_factory=dict)
    row_count: int = 0
    promoted_types: dict[str, pa.DataType] = field(default_factory=dict)
    non_null_counts: Counter[str] = field(default_factory=Counter)
    first_occurrences: dict[str, pa.Table] = field(default_factory=dict)


@dataclass(frozen=True)
class _RoutingTask:
    """One partition of an input table, and the join's result for its rows."""

    partition: Partition
    first_row_index: int  # in the input table
    target_row_ids: np.ndarray
    recovered_values: Mapping[str, pa.Table]  # see `JoinResult.recovered_values`


@dataclass(frozen=True)
class _ColumnStatistics:
    """One task's contribution to the fields of `RoutedRows` that have the same names."""

    promoted_types: dict[str, pa.DataType]
    non_null_counts: Counter[str]
    first_occurrences: dict[str, pa.Table]


def route_rows_to_segments(
    batch: Batch,
    role: str,
    schema_mapping: SchemaMapping,
    join_result: JoinResult,
    join_target: JoinTarget,
    categorical_columns: Collection[str],
) -> RoutedRows:
    """Cast the input of `batch` with `role`, and shuffle its rows by the segment of their row id in `join_result`.

    The same pass collects the distinct values of `categorical_columns`.

    Raises:
        InputError: If a value cannot be cast to its stored type.
    """
    target_row_ids = join_result.target_row_ids.get(role)
    row_count = 0 if target_row_ids is None else int(np.count_nonzero(target_row_ids != SKIPPED_ROW_ID))
    if not row_count:
        return RoutedRows()
    batch_input = batch.nonempty_inputs[role]
    state_schema = schema_mapping.state_schema
    max_partition_rows = compute_max_partition_rows(len(state_schema.types) + 1, batch_input.dataset.long_text_sizes)
    next_row_id = join_target.next_row_id
    segment_starts = [segment.first_row for segment in join_target.stored_rows.segments]
    new_row_starts = range(next_row_id, next_row_id + join_result.new_row_count, max_partition_rows)
    router = _RowRouter(
        table_name=batch_input.name,
        input_columns=schema_mapping.input_columns[role],
        state_schema=state_schema,
        first_row_ids=np.array([*segment_starts, *new_row_starts]),
        categorical_columns=categorical_columns,
    )
    tasks = [
        _create_routing_task(partition, first_row_index, role, join_result)
        for partition, first_row_index in batch_input.partitions_with_offsets
    ]
    task_statistics, partitions_by_segment = batch.shuffle_rows(router, tasks, "Reading the batch")
    statistics = _merge_statistics(task_statistics)
    return RoutedRows(
        partitions_by_segment=partitions_by_segment,
        row_count=row_count,
        promoted_types=statistics.promoted_types,
        non_null_counts=statistics.non_null_counts,
        first_occurrences=statistics.first_occurrences,
    )


def _create_routing_task(
    partition: Partition, first_row_index: int, role: str, join_result: JoinResult
) -> _RoutingTask:
    """Pair `partition`, which starts at `first_row_index` of the input with `role`, with its part of `join_result`."""
    end_row_index = first_row_index + partition.row_count
    recovered_values = {}
    if role == "add":
        is_in_partition = (pc.field(ROW_INDEX_COLUMN) >= first_row_index) & (pc.field(ROW_INDEX_COLUMN) < end_row_index)
        for name, tables in join_result.recovered_values.items():
            recovered_values[name] = pa.concat_tables(tables).filter(is_in_partition)
    target_row_ids = join_result.target_row_ids[role][first_row_index:end_row_index]
    return _RoutingTask(partition, first_row_index, target_row_ids, recovered_values)


def _merge_statistics(task_statistics: Sequence[_ColumnStatistics]) -> _ColumnStatistics:
    """Combine `task_statistics`, which must not be empty, into the statistics of the whole input table."""
    promoted_types: dict[str, pa.DataType] = {}
    non_null_counts = Counter[str]()
    for statistics in task_statistics:
        promoted_types |= statistics.promoted_types
        non_null_counts += statistics.non_null_counts
    first_occurrences = {
        name: pa.concat_tables([statistics.first_occurrences[name] for statistics in task_statistics])
        for name in task_statistics[0].first_occurrences
    }
    return _ColumnStatistics(promoted_types, non_null_counts, first_occurrences)


@dataclass(frozen=True)
class _RowRouter:
    """The shuffle's map function, which casts one partition of an input table and sends its rows to their segments."""

    table_name: str
    input_columns: Mapping[str, str]  # the input's column names, by stored name
    state_schema: StateSchema
    first_row_ids: np.ndarray  # of each target partition, ascending
    categorical_columns: Collection[str]

    def __call__(self, send: ShuffleWriter, task: _RoutingTask) -> _ColumnStatistics:
        """Send each row of `task` that the join did not skip, and return statistics of those rows."""
        stored_types = self.state_schema.types
        selected_indices = np.flatnonzero(task.target_row_ids != SKIPPED_ROW_ID)
        columns = self._read_stored_columns(task, selected_indices)
        encoded_columns = {
            name: values.dictionary_encode() for name, values in columns.items() if name in self.categorical_columns
        }
        row_indices = task.first_row_index + selected_indices
        statistics = _ColumnStatistics(
            promoted_types={name: values.type for name, values in columns.items() if values.type != stored_types[name]},
            non_null_counts=Counter({name: len(values) - values.null_count for name, values in columns.items()}),
            first_occurrences={
                name: find_first_occurrences(values, row_indices) for name, values in encoded_columns.items()
            },
        )
        for name, values in encoded_columns.items():
            if len(values.dictionary) <= MAX_INT8_DICTIONARY_SIZE:  # one byte for each value makes the shuffle smaller
                columns[name] = values.cast(pa.dictionary(pa.int8(), stored_types[name]))
        row_ids = task.target_row_ids[selected_indices]
        segment_indices = np.searchsorted(self.first_row_ids, row_ids, side="right") - 1
        send_rows(send, pa.table(columns | {self.state_schema.row_column: row_ids}), segment_indices)
        return statistics

    def _read_stored_columns(self, task: _RoutingTask, selected_indices: np.ndarray) -> dict[str, pa.Array]:
        """Read the rows at `selected_indices` of `task`, and return their columns by stored name, in stored types."""
        table = task.partition.read(list(self.input_columns.values()))
        skips_rows = len(selected_indices) < task.partition.row_count
        columns = {}
        errors = ErrorCollector()
        for name, input_name in self.input_columns.items():
            with errors.catch_input_error(name):
                values = table[input_name]
                if skips_rows and get_canonical_type(values.type) is not None:  # the cast rejects any other type
                    values = to_canonical_array(values).take(selected_indices)
                if name in task.recovered_values:
                    row_indices = task.first_row_index + selected_indices
                    values = _replace_values(to_canonical_array(values), row_indices, task.recovered_values[name])
                columns[name] = cast_to_stored_type(values, name, self.state_schema, self.table_name)
        errors.raise_if_errors()
        return columns


def _replace_values(values: pa.Array, row_indices: np.ndarray, replacements: pa.Table) -> pa.Array:
    """Overwrite those `values` whose entry in `row_indices` has a row in the table `replacements`."""
    replacement_indices = pc.index_in(row_indices, replacements[ROW_INDEX_COLUMN])
    replacement_values = to_canonical_array(replacements["value"]).take(replacement_indices)
    return pc.if_else(replacement_indices.is_valid(), replacement_values, values)


def collect_sorted_columns(
    partitions: Sequence[Partition], column_names: Sequence[str], state_schema: StateSchema
) -> dict[str, pa.Array]:
    """Read `column_names` and the row ids from `partitions`, sorted by row id, in the types of `state_schema`."""
    all_names = [*column_names, state_schema.row_column]
    tables = [partition.read(all_names) for partition in partitions]
    arrow_schema = state_schema.arrow_schema
    columns = {}
    for name in all_names:
        data_type = arrow_schema.field(name).type
        chunks = [promote_array(to_canonical_array(table[name]), data_type, name) for table in tables]
        columns[name] = pa.concat_arrays(chunks)
    row_ids = columns[state_schema.row_column].to_numpy()
    is_sorted = (row_ids[:-1] < row_ids[1:]).all()
    if is_sorted:
        return columns
    order = np.argsort(row_ids)
    return {name: values.take(order) for name, values in columns.items()}
