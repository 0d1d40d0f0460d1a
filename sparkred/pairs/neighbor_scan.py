"""Count, inside one task, each row's neighbors: the rows that no selected attribute discerns from it."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from sparkred.pairs.blocks import PairBlocks
from sparkred.pairs.kernels.types import CountBuffer, PairQuery
from sparkred.pairs.partitioning import ShardRef, iter_duplicate_pairs
from sparkred.pairs.scan import BlockScan, ScanConfig
from sparkred.preprocessing.shard import Shard, ShardHandle

# Shards, each with some of its labeled rows in label order.
LabeledShards = Sequence[tuple[Shard, np.ndarray]]
# Each item is all pairs between some rows of shard A and some rows of shard B, both in label order.
CrossShardRowLists = Sequence[tuple[np.ndarray, np.ndarray]]
# `count_function(a, rows, b, row_lists)` returns counts, with one row for each of the `rows` of shard `a`.
CountFunction = Callable[[Shard, np.ndarray, Shard, CrossShardRowLists], np.ndarray]


def get_labeled_rows(shard: Shard) -> np.ndarray:
    """Return the labeled rows of `shard` in label order."""
    unlabeled_count = shard.label_counts[0]
    return shard.rows_by_label[unlabeled_count:]


def load_labeled_shards(handles: Sequence[ShardHandle]) -> LabeledShards:
    """Load the shards of `handles`, each with all of its labeled rows."""
    shards = [handle.load_shard() for handle in handles]
    return [(shard, get_labeled_rows(shard)) for shard in shards]


def get_count_column_count(query: PairQuery) -> int:
    """Return the number of columns in the result of `count_neighbors` for `query`."""
    return 1 + len(query.key_counts) if len(query.candidate_slots) else 1


def count_neighbors(
    a: Shard,
    rows: np.ndarray,
    shard_blocks: Sequence[tuple[Shard, PairBlocks]],
    query: PairQuery,
    scan_config: ScanConfig,
) -> np.ndarray:
    """Count the neighbors of the `rows` of `a` in `shard_blocks`, each of which is a shard and its pairs with `a`.

    Returns:
        int64 [row, column]. Column 0 is the neighbors under the selected slots of `query`. If it has candidates, column
        `1 + slot` is the neighbors that remain if that candidate is selected too.
    """
    first_row = int(rows.min()) if len(rows) else 0
    last_row = int(rows.max()) if len(rows) else 0
    counts = np.zeros((last_row + 1 - first_row, get_count_column_count(query)), np.int64)
    output = CountBuffer(counts, row_offset=first_row, row_stride=1)
    for b, blocks in shard_blocks:
        if len(blocks.ranges):
            BlockScan(a.encoded, b.encoded, blocks, query, scan_config).accumulate_counts(output)
    row_counts = counts.take(rows - first_row, axis=0)
    convert_to_remaining_neighbors(row_counts)
    return row_counts


def convert_to_remaining_neighbors(counts: np.ndarray) -> None:
    """Replace the neighbors that each slot discerns, in the kernel's [row, column] `counts`, with those that remain."""
    np.subtract(counts[:, :1], counts[:, 1:], out=counts[:, 1:])


def count_with_deduplication(
    count_function: CountFunction, a: Shard, rows: np.ndarray, b: Shard, row_lists: CrossShardRowLists
) -> np.ndarray:
    """Return `count_function(a, rows, b, row_lists)`, computed on distinct rows only.

    Of each group of duplicates among `rows`, a list in `row_lists` must contain all or none.
    """
    if a.duplicates:
        # Count one representative of each group, and copy its counts to the other rows.
        group_ids = a.duplicates.group_ids
        distinct_group_ids, group_indices = np.unique(group_ids[rows], return_inverse=True)
        representatives = a.take_rows(a.duplicates.representative_rows[distinct_group_ids])
        representative_lists = [
            (np.searchsorted(distinct_group_ids, np.unique(group_ids[a_rows])).astype(np.uint32), b_rows)
            for a_rows, b_rows in row_lists
        ]
        representative_rows = np.arange(len(distinct_group_ids), dtype=np.uint32)
        counts = count_with_deduplication(count_function, representatives, representative_rows, b, representative_lists)
        return np.asarray(counts[group_indices])
    if not b.duplicates:
        return count_function(a, rows, b, row_lists)

    row_lists_by_weight: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
    for a_rows, b_rows in row_lists:
        for weight, distinct_b_rows in b.to_weighted_rows(b_rows):
            row_lists_by_weight.setdefault(weight, []).append((a_rows, distinct_b_rows))
    weighted_counts = (
        weight * count_function(a, rows, b, distinct_lists) for weight, distinct_lists in row_lists_by_weight.items()
    )
    return reduce(operator.iadd, weighted_counts)


def count_owned_neighbors(
    count_function: CountFunction, a: Shard, rows: np.ndarray, a_ref: ShardRef, b_ref: ShardRef
) -> np.ndarray:
    """Apply `count_function` to the `rows` of `a` and the labeled rows of `b_ref`, without pairs of other buckets.

    `a` is the loaded shard of `a_ref`.
    """
    b = b_ref.handle.load_shard()
    b_rows = get_labeled_rows(b)
    counts = count_with_deduplication(count_function, a, rows, b, [(rows, b_rows)])
    if not b_ref.provenance:
        return counts

    replica_masks = a_ref.get_replica_masks(rows)
    duplicate_lists = [
        (rows[a_indices], b_rows[b_indices])
        for a_indices, b_indices in iter_duplicate_pairs(replica_masks, b_ref.get_replica_masks(b_rows))
    ]
    if duplicate_lists:
        is_replica = replica_masks > 0
        counts[is_replica] -= count_with_deduplication(count_function, a, rows[is_replica], b, duplicate_lists)
    return counts


def sum_counts_by_row(partial_counts: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Add up `partial_counts`, each of which is distinct row indices and their counts.

    Returns:
        All row indices in ascending order, and their int32 sums.
    """
    all_row_indices = np.unique(np.concatenate([row_indices for row_indices, _ in partial_counts]))
    _, first_counts = partial_counts[0]
    sums = np.zeros((len(all_row_indices), *first_counts.shape[1:]), np.int32)
    for row_indices, counts in partial_counts:
        sums[np.searchsorted(all_row_indices, row_indices)] += counts
    return [all_row_indices, sums]
