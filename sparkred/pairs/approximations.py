"""Compute each row's membership in the lower and upper approximations of each class.

The definitions are 4 and 5 of Wang et al. (2017), on variable-precision neighborhood rough sets. A row is in a class's
lower approximation if at most a fraction `precision` of its neighbors are outside that class, and in the upper
approximation if more than that fraction are inside it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkred.io.column_names import list_id_columns
from sparkred.io.dataset import Dataset, Partition
from sparkred.io.partition_cache import CachePartition, create_partition_cache
from sparkred.io.types import to_canonical_array
from sparkred.options.base import IdColumns
from sparkred.pairs.neighbor_counts import NeighborClassCounter, NeighborCountTask, prepare_count_tasks
from sparkred.pairs.region_totals import compute_misclassification_limits
from sparkred.preprocessing.encoder import EncodedTable

REGION_NAMES = ["excluded", "positive", "boundary"]
EXCLUDED_REGION, POSITIVE_REGION, BOUNDARY_REGION = range(len(REGION_NAMES))
MAX_TOP_CONFLICT_ROWS = 10


@dataclass(frozen=True)
class Approximations:
    """The region and neighbor counts of every row as `dataset`, and their totals."""

    dataset: Dataset
    lower_counts: np.ndarray  # [class]: the rows in its lower approximation.
    upper_counts: np.ndarray  # [class]: the rows in its upper approximation.
    outvoted_count: int  # The rows in the lower approximation of a class other than their own.
    top_conflict_rows: list[tuple[int, int]]  # (row index, neighbors with another label), the most conflicts first.


@dataclass(frozen=True)
class _ApproximationContext:
    """The arguments that all tasks share."""

    counter: NeighborClassCounter
    id_column: IdColumns | None
    label_column: str
    classes: pa.Array
    cache_partition: CachePartition


class _SliceApproximations(NamedTuple):
    """The part of `Approximations` for one slice of the table."""

    partition: Partition
    schema: pa.Schema
    lower_counts: np.ndarray
    upper_counts: np.ndarray
    outvoted_count: int
    top_conflict_rows: list[tuple[int, int]]


def _read_identifying_columns(
    context: _ApproximationContext, task: NeighborCountTask, table_indices: np.ndarray
) -> dict[str, Any]:
    """Return the first output columns: the ids of the rows of `task`, or else `table_indices`, and their labels."""
    id_columns = list_id_columns(context.id_column)
    input_table = task.input_rows.read([*id_columns, context.label_column])
    columns: dict[str, Any] = {} if id_columns else {"row": table_indices}
    for name in id_columns:
        output_name = f"id_{name}" if len(id_columns) > 1 else "id"
        columns[output_name] = to_canonical_array(input_table[name])
    columns["label"] = to_canonical_array(input_table[context.label_column])
    return columns


def _compute_slice_approximations(context: _ApproximationContext, task: NeighborCountTask) -> _SliceApproximations:
    """Classify the rows of `task` by their neighbor counts, and store them as a partition of the output."""
    shard_slice = task.shard_slice
    counts = task.compute_counts(context.counter)[:, 0]  # [row, class]
    labels = shard_slice.handle.load_shard().labels[shard_slice.start : shard_slice.stop]
    table_indices = shard_slice.row_offset + np.arange(len(labels))
    is_labeled = labels >= 0

    neighborhood_sizes = counts.sum(axis=1)
    limits = compute_misclassification_limits(neighborhood_sizes, context.counter.precision)[:, None]
    is_in_lower = (neighborhood_sizes[:, None] - counts <= limits) & is_labeled[:, None]
    is_in_upper = counts > limits
    is_positive = is_in_lower.any(axis=1)
    lower_classes = is_in_lower.argmax(axis=1)
    is_outvoted = is_positive & (lower_classes != labels)
    conflict_counts = neighborhood_sizes - counts[np.arange(len(labels)), labels]
    regions = np.select([is_positive, is_labeled], [POSITIVE_REGION, BOUNDARY_REGION], EXCLUDED_REGION)

    upper_offsets = np.append(0, is_in_upper.sum(axis=1).cumsum()).astype(np.int32)
    _, upper_classes = np.nonzero(is_in_upper)
    table = pa.table(
        {
            **_read_identifying_columns(context, task, table_indices),
            "region": pa.array(REGION_NAMES).take(regions),
            "neighbours": neighborhood_sizes,
            "conflicts": conflict_counts,
            "outvoted": is_outvoted,
            "lower": context.classes.take(pa.array(lower_classes, mask=~is_positive)),
            "upper": pa.ListArray.from_arrays(upper_offsets, context.classes.take(upper_classes)),
            **{f"count_{name}": counts[:, index].copy() for index, name in enumerate(context.classes.to_pylist())},
        }
    )
    top_rows = np.argsort(-conflict_counts, kind="stable")[:MAX_TOP_CONFLICT_ROWS]
    return _SliceApproximations(
        partition=context.cache_partition(table),
        schema=table.schema,
        lower_counts=is_in_lower.sum(axis=0),
        upper_counts=is_in_upper.sum(axis=0),
        outvoted_count=int(is_outvoted.sum()),
        top_conflict_rows=[(int(table_indices[row]), int(conflict_counts[row])) for row in top_rows],
    )


def compute_approximations(
    table: EncodedTable,
    selected_attributes: Sequence[int],
    precision: Fraction,
    euclidean: bool,
    id_column: IdColumns | None,
) -> Approximations:
    """Compute the approximations of each class of `table` under `selected_attributes`.

    `table` must have at least one class. Output rows are identified by `id_column`, or else by their index.
    """
    counter = NeighborClassCounter.from_attribute_sets(table, [selected_attributes], precision, euclidean)
    context = _ApproximationContext(
        counter, id_column, str(table.profile.label), table.profile.classes, create_partition_cache(table.engine)
    )
    tasks = prepare_count_tasks(table, counter)
    results = table.engine.map_tasks(partial(_compute_slice_approximations, context), tasks, "Counting neighbors")

    conflict_rows = [
        (row_index, conflict_count)
        for result in results
        for row_index, conflict_count in result.top_conflict_rows
        if conflict_count
    ]
    conflict_rows.sort(key=lambda conflict_row: -conflict_row[1])
    return Approximations(
        dataset=Dataset("the regions", results[0].schema, tuple(result.partition for result in results)),
        lower_counts=np.sum([result.lower_counts for result in results], axis=0),
        upper_counts=np.sum([result.upper_counts for result in results], axis=0),
        outvoted_count=sum(result.outvoted_count for result in results),
        top_conflict_rows=conflict_rows[:MAX_TOP_CONFLICT_ROWS],
    )
