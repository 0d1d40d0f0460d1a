"""Count neighbors by class without scanning every row against every class.

To find a majority, the classes are the leaves of a tree, whose nodes are ranges of class indices. A row descends only
into the nodes in which it has enough neighbors, and one scan serves many nodes of a level.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sparkred.pairs.blocks import LABELED_PAIRS, PairBlocks, RowsByLabel, build_pair_blocks, compute_group_offsets
from sparkred.pairs.kernels.types import CountBuffer, PairQuery
from sparkred.pairs.neighbor_scan import (
    CrossShardRowLists,
    LabeledShards,
    convert_to_remaining_neighbors,
    count_neighbors,
    get_count_column_count,
)
from sparkred.pairs.scan import BlockScan, ScanConfig
from sparkred.preprocessing.shard import Shard

CLASS_TREE_FANOUT = 4
MAX_LISTED_PAIRS_PER_CLASS = 20  # For each row. Visiting that many pairs takes as long as a scan of one class.
MIN_SCAN_ROWS = 1024  # Amortizes the fixed cost of a scan.
MAX_SUBTRACTED_PAIR_FRACTION = 0.125  # See `ClassScanner.count_conflicts`.
UNREACHABLE_COUNT = np.iinfo(np.int64).max

# Each item is a weight, a shard, and labeled rows of that shard in label order, each of which counts `weight` times.
WeightedShards = Sequence[tuple[int, Shard, np.ndarray]]


def _build_cross_products(row_lists: CrossShardRowLists) -> PairBlocks:
    return PairBlocks.concatenate_blocks([PairBlocks.from_cross_product(*lists) for lists in row_lists])


def _build_class_range_blocks(
    a_rows: np.ndarray, first_classes: np.ndarray, range_length: int, b: Shard, b_rows: np.ndarray
) -> PairBlocks:
    """Pair each of `a_rows` with the `b_rows` in the `range_length` classes from its entry in `first_classes` on.

    Consecutive rows with the same first class share a block. `b_rows` must be in label order.
    """
    a_starts = np.flatnonzero(np.diff(first_classes, prepend=-1))
    b_labels = b.labels[b_rows]
    b_starts = np.searchsorted(b_labels, first_classes[a_starts]).tolist()
    b_stops = np.searchsorted(b_labels, first_classes[a_starts] + range_length).tolist()
    a_ranges = pairwise([*a_starts.tolist(), len(a_rows)])
    ranges = [(*a_range, start, stop, 0) for a_range, start, stop in zip(a_ranges, b_starts, b_stops, strict=True)]
    return PairBlocks.from_ranges(a_rows, b_rows, ranges)


@dataclass(frozen=True)
class ClassScanner:
    """Scans for the neighbors under `query` among `class_count` classes.

    Columns are those of `count_neighbors`. The methods that take `row_lists` are `CountFunction`s.
    """

    query: PairQuery
    class_count: int
    scan_config: ScanConfig

    def count_same_class(self, a: Shard, rows: np.ndarray, b: Shard, row_lists: CrossShardRowLists) -> np.ndarray:
        """Return the int64 [row, column] neighbors that have the row's label."""
        return self._scan_blocks(a, rows, b, self._build_same_class_blocks(a, b, row_lists))

    def count_conflicts(self, a: Shard, rows: np.ndarray, b: Shard, row_lists: CrossShardRowLists) -> np.ndarray:
        """Return the int64 [row, column] neighbors that have another label.

        Blocks of only such pairs contain each row once for each halving of the classes. So if few pairs are within a
        class, it is faster to subtract those from all pairs.
        """
        if self.class_count > CLASS_TREE_FANOUT:
            same_class_blocks = self._build_same_class_blocks(a, b, row_lists)
            all_blocks = _build_cross_products(row_lists)
            if same_class_blocks.pair_count < MAX_SUBTRACTED_PAIR_FRACTION * all_blocks.pair_count:
                counts = self._scan_blocks(a, rows, b, all_blocks)
                counts -= self._scan_blocks(a, rows, b, same_class_blocks)
                return counts
        block_sets = [
            build_pair_blocks(LABELED_PAIRS, RowsByLabel.from_shard(a, a_rows), RowsByLabel.from_shard(b, b_rows))
            for a_rows, b_rows in row_lists
        ]
        return self._scan_blocks(a, rows, b, PairBlocks.concatenate_blocks(block_sets))

    def count_by_class(self, a: Shard, rows: np.ndarray, b: Shard, row_lists: CrossShardRowLists) -> np.ndarray:
        """Return the int32 [row, column, class] neighbors."""
        query = self.query
        estimated_neighbor_count = b.row_count * query.selectivity[query.selected_slots].prod()
        has_few_pairs = estimated_neighbor_count < MAX_LISTED_PAIRS_PER_CLASS * self.class_count
        if self.class_count > CLASS_TREE_FANOUT and (has_few_pairs or query.euclidean):
            return self._count_listed_pairs_by_class(a, rows, b, row_lists)
        offsets_by_list = [
            compute_group_offsets(np.bincount(b.labels[b_rows]), self.class_count) for _, b_rows in row_lists
        ]
        counts = np.empty((len(rows), get_count_column_count(query), self.class_count), np.int32)
        for label in range(self.class_count):
            class_row_lists = [
                (a_rows, b_rows[offsets[label] : offsets[label + 1]])
                for (a_rows, b_rows), offsets in zip(row_lists, offsets_by_list, strict=True)
            ]
            counts[:, :, label] = self._scan_blocks(a, rows, b, _build_cross_products(class_row_lists))
        return counts

    def _count_listed_pairs_by_class(
        self, a: Shard, rows: np.ndarray, b: Shard, row_lists: CrossShardRowLists
    ) -> np.ndarray:
        """Implement `count_by_class` in one scan, which visits each pair of neighbors."""
        # The output has an entry for every row of side A, so that side is a shard of only `rows`.
        compact_rows = np.empty(a.row_count, np.uint32)
        compact_rows[rows] = np.arange(len(rows))
        blocks = _build_cross_products([(compact_rows[a_rows], b_rows) for a_rows, b_rows in row_lists])
        column_count = get_count_column_count(self.query)
        counts = np.zeros((len(rows) * self.class_count, column_count), np.int64)
        query = self.query._replace(rectangle_depth=-1)
        block_scan = BlockScan(a.take_rows(rows).encoded, b.encoded, blocks, query, self.scan_config)
        block_scan.accumulate_counts(CountBuffer(counts, 0, self.class_count, np.array(b.labels)))
        convert_to_remaining_neighbors(counts)
        return counts.reshape(len(rows), self.class_count, column_count).transpose(0, 2, 1).astype(np.int32, order="C")

    def find_majorities(
        self, a: Shard, rows: np.ndarray, neighbor_shards: LabeledShards, min_counts: np.ndarray
    ) -> np.ndarray:
        """Return bool [row, column]: whether one class of `neighbor_shards` has at least `min_counts` neighbors.

        `min_counts` is int64 [row, column], and equal for duplicate rows. If it exceeds half of the neighbors, a row
        descends along at most one path for each column.
        """
        row_keys = a.duplicates.group_ids[rows] if a.duplicates else rows
        _, distinct_indices, inverse_indices = np.unique(row_keys, return_index=True, return_inverse=True)
        min_counts = min_counts[distinct_indices]
        weighted_shards = [
            (weight, b, distinct_rows)
            for b, b_rows in neighbor_shards
            for weight, distinct_rows in b.to_weighted_rows(b_rows)
        ]
        has_majority = np.zeros(min_counts.shape, bool)
        for indices, counts in self._iter_class_counts(a, rows[distinct_indices], weighted_shards, min_counts):
            entries, columns = np.nonzero(counts >= min_counts[indices])
            has_majority[indices[entries], columns] = True
        return np.asarray(has_majority[inverse_indices])

    def _iter_class_counts(
        self, a: Shard, rows: np.ndarray, weighted_shards: WeightedShards, min_counts: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield batches of indices into `rows`, each with the [index, column] neighbors in one class.

        A row's class is skipped only if no column reaches the row's `min_counts`.
        """
        batch_size = max(len(rows), MIN_SCAN_ROWS)
        root_length = CLASS_TREE_FANOUT
        while root_length < self.class_count:
            root_length *= CLASS_TREE_FANOUT

        def descend_nodes(
            parent_indices: np.ndarray, parent_classes: np.ndarray, parent_length: int
        ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            range_length = parent_length // CLASS_TREE_FANOUT
            child_classes = np.add.outer(np.arange(0, parent_length, range_length), parent_classes).ravel()
            is_valid = child_classes < self.class_count
            child_classes = child_classes[is_valid]
            child_indices = np.tile(parent_indices, CLASS_TREE_FANOUT)[is_valid]
            for start in range(0, len(child_indices), batch_size):
                indices = child_indices[start : start + batch_size]
                classes = child_classes[start : start + batch_size]
                counts = self._count_in_class_ranges(a.take_rows(rows[indices]), classes, range_length, weighted_shards)
                if range_length == 1:
                    yield indices, counts
                else:
                    has_enough = (counts >= min_counts[indices]).any(axis=1)
                    yield from descend_nodes(indices[has_enough], classes[has_enough], range_length)

        return descend_nodes(np.arange(len(rows)), np.zeros(len(rows), np.int64), root_length)

    def _count_in_class_ranges(
        self, a: Shard, first_classes: np.ndarray, range_length: int, weighted_shards: WeightedShards
    ) -> np.ndarray:
        """Count the neighbors of each row of `a` in the `range_length` classes from its entry in `first_classes` on."""
        rows = np.arange(a.row_count, dtype=np.uint32)
        counts = np.zeros((len(rows), get_count_column_count(self.query)), np.int64)
        for weight, b, b_rows in weighted_shards:
            blocks = _build_class_range_blocks(rows, first_classes, range_length, b, b_rows)
            counts += weight * self._scan_blocks(a, rows, b, blocks)
        return counts

    def _build_same_class_blocks(self, a: Shard, b: Shard, row_lists: CrossShardRowLists) -> PairBlocks:
        block_sets = [_build_class_range_blocks(a_rows, a.labels[a_rows], 1, b, b_rows) for a_rows, b_rows in row_lists]
        return PairBlocks.concatenate_blocks(block_sets)

    def _scan_blocks(self, a: Shard, rows: np.ndarray, b: Shard, blocks: PairBlocks) -> np.ndarray:
        return count_neighbors(a, rows, [(b, blocks)], self.query, self.scan_config)
