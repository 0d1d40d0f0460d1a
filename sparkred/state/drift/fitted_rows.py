"""Measure how a column varied over time in the fitted table, of which the baseline has only the totals.

Rows are ordered as batches added them, and those of the first table by id, so that the order of a file has no effect.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.engine.base import Engine
from sparkred.io.dataset import Partition
from sparkred.io.types import to_canonical_array, to_float_array
from sparkred.model.baseline import hash_class_label
from sparkred.model.summary import ColumnBaseline
from sparkred.state.data.rows import EMPTY_ROW_IDS, StoredRows
from sparkred.state.drift.counts import MISSING_COUNT_INDEX, compute_range_masks
from sparkred.state.metadata.history import HistoryEntry, iter_lineage

PERIOD_COUNT = 4  # the newest rows are divided into this many periods; a recurring pattern shows in each
BATCHES_PER_PERIOD = 14
MAX_ROW_COUNT = 200_000
MIN_WINDOW_ROW_COUNT = 100  # unless the batch is smaller; real tables have runs of dozens of similar rows
MIN_TRANSIENT_FREQUENCY = 10  # the occurrences of a rarer category may be close together by chance
GROWTH_QUANTILE = 0.99
NO_MATCHES = np.empty(0, bool)


@dataclass(frozen=True)
class FittedRows:
    """The newest of the `stored_rows` that the model was last fitted on. Nothing is read before it is needed.

    Each `match_*` method returns a mask for `list_usual_counts`, from the oldest row to the newest.

    Attributes:
        stored_rows: The rows of the state.
        history: The history of the state.
        next_row_id: The row id that the next added row gets.
        batch_row_count: The number of rows that the batch adds, which determines how many rows are read.
        engine: The engine that runs the tasks.
    """

    stored_rows: StoredRows
    history: Sequence[HistoryEntry]
    next_row_id: int
    batch_row_count: int
    engine: Engine
    _last_column: dict[str, pa.Array] = field(default_factory=dict)  # Several tests in a row read the same column.

    def match_counted_values(self, name: str, baseline: ColumnBaseline, count_indices: list[int]) -> np.ndarray:
        """Match the values of column `name` that the `DriftCounts` at `count_indices` count against `baseline`."""
        if baseline.rows != self._fit_entry.rows:  # The column was added after the fit.
            return NO_MATCHES
        values = self._read_column(name)
        if count_indices == [MISSING_COUNT_INDEX]:
            return np.asarray(values.is_null())
        masks = compute_range_masks(to_float_array(values.drop_null()), baseline)
        return np.asarray(np.any([masks[index] for index in count_indices], axis=0))

    def match_class(self, label_column: str, class_key: str) -> np.ndarray:
        """Match the labels in `label_column` whose `hash_class_label` is `class_key`."""
        labels = self._read_column(label_column).drop_null().dictionary_encode()
        class_indices = np.asarray(labels.indices)
        if len(set(class_indices[-MIN_WINDOW_ROW_COUNT:])) == 1:  # The table is sorted by class, and not by time.
            return NO_MATCHES
        is_class = np.array([hash_class_label(label) == class_key for label in labels.dictionary.to_pylist()], bool)
        return is_class[class_indices]

    def match_transient_categories(self, name: str) -> np.ndarray:
        """Match the categories of column `name` that last for under one period, such as the id of a load."""
        codes = np.asarray(self._read_column(name).drop_null().dictionary_encode().indices)
        _, first_indices, frequencies = np.unique(codes, return_index=True, return_counts=True)
        last_indices = len(codes) - 1 - np.unique(codes[::-1], return_index=True)[1]
        period_length = len(codes) // PERIOD_COUNT
        is_transient = (last_indices - first_indices < period_length) & (frequencies >= MIN_TRANSIENT_FREQUENCY)
        matches: np.ndarray = is_transient[codes]
        return matches if matches[:period_length].any() else NO_MATCHES  # A category may also be merely recent.

    def estimate_growth(self, name: str) -> float:
        """Return the expected growth since the fit of the high values of column `name`, if they grew in each period."""
        values = to_float_array(self._read_column(name))
        periods = [period[np.isfinite(period)] for period in np.array_split(values, PERIOD_COUNT)]
        if not all(map(len, periods)):
            return 0.0
        growth_per_period = np.diff([np.quantile(period, GROWTH_QUANTILE) for period in periods]).min()
        added_row_count = self.next_row_id - self._end_row_id + self.batch_row_count
        return max(0.0, float(growth_per_period)) * PERIOD_COUNT * added_row_count / len(self._row_ids)

    def _read_column(self, name: str) -> pa.Array:
        """Return the values of column `name`, from the oldest row to the newest."""
        if name not in self._last_column:
            sorted_row_ids = np.sort(self._row_ids)
            partitions = self.stored_rows.select_rows(sorted_row_ids)
            chunks = self.engine.map_tasks(partial(_read_values, name), partitions, "Measuring drift")
            values = pa.chunked_array(chunks, self.stored_rows.state_schema.types[name]).combine_chunks()
            self._last_column.clear()
            self._last_column[name] = values.take(np.searchsorted(sorted_row_ids, self._row_ids))
        return self._last_column[name]

    @cached_property
    def _fit_entry(self) -> HistoryEntry:
        lineage = iter_lineage(self.history)
        refits = (entry for entry in lineage if entry.operation == "refit" or entry.outcome.get("refitted"))
        return next(refits, self.history[0])

    @cached_property
    def _end_row_id(self) -> int:
        """The first row id that was assigned after the last fit. Rolled-back batches have used row ids too."""
        later_entries = (entry for entry in self.history if entry.version > self._fit_entry.version)
        return self.next_row_id - sum(entry.inserted + entry.replaced for entry in later_entries)

    @cached_property
    def _row_ids(self) -> np.ndarray:
        """The row ids, from the oldest row to the newest."""
        key_columns = self.stored_rows.state_schema.unique_columns
        read_keys = partial(_read_newest_keys, key_columns, self.history[0].rows, self._end_row_id)
        partitions = self.stored_rows.live_dataset.partitions
        newest_keys = self.engine.map_tasks(partial(read_keys, 1), partitions, "Measuring drift")
        partitions = [partition for partition, keys in zip(partitions, newest_keys, strict=True) if len(keys)]
        if not partitions:
            return EMPTY_ROW_IDS

        # To bound the driver's memory, collect keys only from as many of the newest segments as have enough rows.
        row_count = min(MAX_ROW_COUNT, PERIOD_COUNT * BATCHES_PER_PERIOD * self.batch_row_count)
        partitions = [partitions[index] for index in _select_newest(pa.concat_tables(newest_keys), len(partitions))]
        last_index = np.searchsorted(np.cumsum([partition.row_count for partition in partitions]), row_count)
        key_tables = self.engine.map_tasks(
            partial(read_keys, row_count), partitions[: last_index + 1], "Measuring drift"
        )
        keys = pa.concat_tables(key_tables)
        return np.asarray(keys.columns[-1])[_select_newest(keys, row_count)][::-1]


def _read_values(name: str, partition: Partition) -> pa.Array:
    return to_canonical_array(partition.read([name])[0])


def _read_newest_keys(
    key_columns: Sequence[str], first_table_row_count: int, end_row_id: int, row_count: int, partition: Partition
) -> pa.Table:
    """Return the sort keys of the newest `row_count` rows of `partition` whose row id is below `end_row_id`.

    The keys are the order of arrival, which is equal for the rows of the first table, and then `key_columns`.
    """
    columns = [to_canonical_array(column) for column in partition.read(key_columns).columns]
    row_ids = columns[-1].to_numpy()
    columns.insert(0, np.maximum(row_ids, first_table_row_count - 1))
    keys = pa.table(columns, [str(index) for index in range(len(columns))]).filter(row_ids < end_row_id)
    return keys.take(_select_newest(keys, row_count))


def _select_newest(keys: pa.Table, row_count: int) -> np.ndarray:
    """Return the indices of the `row_count` greatest `keys`, in descending order."""
    if not len(keys):
        return EMPTY_ROW_IDS
    return np.asarray(pc.select_k_unstable(keys, row_count, [(name, "descending") for name in keys.column_names]))


def list_usual_counts(matches: np.ndarray, batch_size: int) -> list[tuple[int, int]]:
    """Return the number of `matches` and the number of rows in each window that a batch may resemble.

    Those are the newest rows, which reflect a trend or a lasting change, and the highest and the lowest count among
    `batch_size` consecutive rows that is reached in every period, as on weekends. A past incident is in neither.
    """
    window_size = min(batch_size, len(matches) // PERIOD_COUNT)
    if not window_size:
        return []
    counts_by_period = []
    for period in np.array_split(matches, PERIOD_COUNT):
        cumulative_counts = np.concatenate([[0], np.cumsum(period)])
        counts_by_period.append(cumulative_counts[window_size:] - cumulative_counts[:-window_size])
    windows = [
        (int(min(counts.max() for counts in counts_by_period)), window_size),
        (int(max(counts.min() for counts in counts_by_period)), window_size),
    ]
    min_window_size = min(window_size, MIN_WINDOW_ROW_COUNT)
    while window_size >= min_window_size:
        windows.append((int(matches[-window_size:].sum()), window_size))
        window_size //= 2
    return windows
