"""Plan a scan of pairs: build the kernels' query, choose a partitioning, and divide the pairs into balanced tasks."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple, cast

import numpy as np

from sparkred.engine.base import Engine
from sparkred.pairs import scan
from sparkred.pairs.blocks import (
    PAIR_TYPES,
    PairBlocks,
    RowListPair,
    RowsByLabel,
    build_pair_blocks,
    count_pairs_by_type,
    divide_rounding_up,
    iter_weighted_row_lists,
    restrict_to_distant_values,
    restrict_to_unequal_keys,
)
from sparkred.pairs.kernels.types import PairQuery
from sparkred.pairs.partitioning import (
    PartitionTree,
    ShardRef,
    build_partition_tree,
    collect_partition_slots,
    iter_duplicate_pairs,
    list_bucket_fractions,
    repartition_shards,
)
from sparkred.pairs.scan import BlockScan, ScanConfig
from sparkred.preprocessing.encoder import EncodedTable
from sparkred.preprocessing.shard import Shard, SpilledShard

MAX_BIN_SELECTIVITY = 0.7  # Blocks are split on a numeric attribute only if its bins have a lower selectivity.
BIN_SPLIT_COST_FACTOR = 2
NON_SPLIT_RANK_OFFSET = 2  # Exceeds the rank of every slot that is split on.
NO_RECTANGLE_DEPTH = -1
PARALLEL_PAIRS_THRESHOLD = 200_000  # For fewer pairs, dispatching subtasks to threads costs more than it saves.
TASKS_PER_CORE = 4
DOMINANT_TASK_FRACTION = 0.9
SWEPT_PAIRS_PER_TASK = 2e10  # A few seconds of work, so that the progress display advances.
SPLIT_PAIRS_PER_TASK = 5e11
# In units of scanning the row within its shard. It is below the true cost, because buckets serve several scans.
REPARTITION_COST_PER_ROW = 3.0


def _pack_slot_mask(slots: np.ndarray, slot_count: int) -> np.ndarray:
    """Return a uint8 bitset of `slot_count` bits, in which those of `slots` are set."""
    mask = np.zeros(slot_count, bool)
    mask[slots] = True
    return np.packbits(mask, bitorder="little")


def build_query(
    table: EncodedTable,
    selected_attributes: Collection[int],
    candidate_attributes: Collection[int],
    euclidean: bool = False,
    required_attributes: Collection[int] = (),
) -> PairQuery:
    """Build the query for the pairs that `selected_attributes` do not discern.

    Args:
        table: The table whose layout and selectivity estimates are used.
        selected_attributes: The attributes that must not discern a pair.
        candidate_attributes: The attributes whose gains are counted.
        euclidean: Whether numeric attributes are combined by Euclidean distance.
        required_attributes: At most one attribute, which must discern a pair for it to be counted.
    """
    layout = table.layout
    slot_count = len(layout.key_counts)
    selected_slots = np.sort(layout.slots[list(selected_attributes)])
    candidate_slots = np.sort(layout.slots[list(candidate_attributes)])
    has_only_code_slots = (layout.slots[[*selected_attributes, *required_attributes]] < layout.code_slot_count).all()
    query = PairQuery(
        selected_slots=selected_slots,
        candidate_slots=candidate_slots,
        selected_mask=_pack_slot_mask(selected_slots, slot_count),
        candidate_mask=_pack_slot_mask(candidate_slots, slot_count),
        radius=layout.radius,
        key_counts=layout.key_counts,
        max_key_distance=layout.key_radius,
        selectivity=table.selectivity[0],
        split_slot_count=0,
        rectangle_depth=len(selected_slots) if has_only_code_slots else NO_RECTANGLE_DEPTH,
        euclidean=euclidean and bool(layout.key_radius[selected_slots].any()),
        required_slots=layout.slots[list(required_attributes)],
    )
    return order_by_selectivity(query, table.selectivity)


def order_by_selectivity(query: PairQuery, selectivity: np.ndarray | None) -> PairQuery:
    """Sort `query.selected_slots` (encoded column indices) so that those that best partition the rows are first.

    `selectivity` has shape [2, slot]. Row 0 is the fraction of row pairs that each column does not discern by value,
    and row 1 the fraction by its one-byte key (category or numeric bin) alone. If it is None, `query` is unchanged.
    """
    if selectivity is None:
        return query
    slots = query.selected_slots
    value_selectivity, key_selectivity = selectivity
    code_slot_count = len(query.key_counts) - len(query.radius)
    is_split_slot = (slots < code_slot_count) | (key_selectivity[slots] < MAX_BIN_SELECTIVITY)
    # Numeric bins cost more: each row is also paired with both adjacent bins, and still needs an exact comparison.
    split_ranks = key_selectivity[slots] * np.where(query.max_key_distance[slots], BIN_SPLIT_COST_FACTOR, 1)
    ranks = np.where(is_split_slot, split_ranks, NON_SPLIT_RANK_OFFSET + value_selectivity[slots])
    return query._replace(
        selected_slots=slots[np.argsort(ranks, kind="stable")],
        selectivity=np.ascontiguousarray(value_selectivity),
        split_slot_count=int(is_split_slot.sum()),
    )


def estimate_undiscerned_fraction(table: EncodedTable, selected_attributes: Collection[int]) -> float:
    """Estimate the fraction of pairs that `selected_attributes` do not discern, assuming that they are independent."""
    return float(np.prod(table.selectivity[0][table.layout.slots[list(selected_attributes)]]))


def _get_distinct_rows(shard: Shard) -> np.ndarray:
    """Return the rows of `shard` in label order, with one row for each known group of duplicates."""
    return shard.duplicates.representative_rows if shard.duplicates else shard.rows_by_label


@dataclass(frozen=True)
class PairTask:
    """One subtask of the pairs between two shards, or within shard A if `b_shard_ref` is None.

    Shards have a bounded size, and blocks are assigned to subtasks only after they are split into small ones. So a
    dominant value cannot make one task slow.
    """

    a_shard_ref: ShardRef
    b_shard_ref: ShardRef | None
    pair_types: Sequence[int]
    scan_config: ScanConfig
    subtask_index: int = 0
    subtask_count: int = 1

    @property
    def pair_counts(self) -> np.ndarray:
        """The number of pairs of each type in all subtasks together, including pairs that another bucket owns."""
        b_label_counts = self.b_shard_ref.handle.label_counts if self.b_shard_ref else None
        pair_counts = count_pairs_by_type(self.a_shard_ref.handle.label_counts, b_label_counts)
        return np.asarray(pair_counts * np.isin(PAIR_TYPES, self.pair_types))

    @property
    def uses_table_indices(self) -> bool:
        """Whether the shard row indices of this task already equal the table row indices."""
        return not (self.a_shard_ref.row_offset or self.a_shard_ref.provenance or self.b_shard_ref)

    def to_table_indices(self, row_pairs: np.ndarray) -> np.ndarray:
        """Convert the [pair, 2] `row_pairs` from row indices in shards A and B to row indices in the table."""
        a_indices = self.a_shard_ref.to_table_indices(row_pairs[:, 0])
        b_indices = (self.b_shard_ref or self.a_shard_ref).to_table_indices(row_pairs[:, 1])
        return np.stack([a_indices, b_indices], axis=1)

    def iter_scans(self, query: PairQuery, exact_counts: bool = False) -> Iterator[tuple[int, int, BlockScan]]:
        """Load the shards, and yield `(pair_type, weight, block_scan)` for the scans that answer `query`.

        The scans visit every pair of this task, or a pair with the same values. If `exact_counts`, their weighted
        counts add up to those of the pairs that this task owns; pairs that another bucket owns have negative weights.
        """
        a = self.a_shard_ref.handle.load_shard()
        b = self.b_shard_ref.handle.load_shard() if self.b_shard_ref else a
        query = order_by_selectivity(query, self.a_shard_ref.selectivity)
        if exact_counts:
            row_lists_by_weight = self._group_row_lists_by_weight(a, b)
        else:
            row_lists_by_weight = {1: [(_get_distinct_rows(a), _get_distinct_rows(b) if self.b_shard_ref else None)]}

        for pair_type, (weight, row_lists) in product(self.pair_types, row_lists_by_weight.items()):
            blocks = _build_blocks(pair_type, a, b, row_lists)
            for slot in query.required_slots:
                blocks = self._restrict_to_discerned_pairs(blocks, a, b, query, slot)
            # A pair type can be a single block, which subtask 0 takes. Rotating spreads the types over the subtasks.
            subtask_index = (self.subtask_index + pair_type) % self.subtask_count
            block_scan = BlockScan(
                a.encoded, b.encoded, blocks, query, self.scan_config, subtask_index, self.subtask_count
            )
            yield pair_type, weight, block_scan

    def _group_row_lists_by_weight(self, a: Shard, b: Shard) -> dict[int, list[RowListPair]]:
        """Express the pairs that this task owns as a weighted sum of pairs of deduplicated row lists."""
        all_pairs = (a.rows_by_label, b.rows_by_label if self.b_shard_ref else None)
        signed_row_lists: list[tuple[int, RowListPair]] = [(1, all_pairs)]
        if self.a_shard_ref.provenance:
            a_masks = self.a_shard_ref.get_replica_masks(a.rows_by_label)
            b_masks = self.b_shard_ref.get_replica_masks(b.rows_by_label) if self.b_shard_ref else None
            for a_indices, b_indices in iter_duplicate_pairs(a_masks, b_masks):
                b_rows = None if b_indices is None else b.rows_by_label[b_indices]
                signed_row_lists.append((-1, (a.rows_by_label[a_indices], b_rows)))

        row_lists_by_weight: dict[int, list[RowListPair]] = {}
        for sign, row_lists in signed_row_lists:
            for weight, distinct_row_lists in iter_weighted_row_lists(a, b, row_lists):
                row_lists_by_weight.setdefault(sign * weight, []).append(distinct_row_lists)
        return row_lists_by_weight

    def _restrict_to_discerned_pairs(
        self, blocks: PairBlocks, a: Shard, b: Shard, query: PairQuery, slot: int
    ) -> PairBlocks:
        """Shrink `blocks` to a superset of their pairs that `slot` discerns."""
        column = slot - a.encoded.codes.shape[1]
        if column < 0:
            return restrict_to_unequal_keys(blocks, a.encoded.keys[slot], b.encoded.keys[slot])
        a_column = a.encoded.values[:, column]
        b_column = b.encoded.values[:, column]
        return restrict_to_distant_values(blocks, a_column, b_column, query.radius[column], self.scan_config.tile_size)


def _build_blocks(pair_type: int, a: Shard, b: Shard, row_lists: Sequence[RowListPair]) -> PairBlocks:
    """Build the blocks of all pairs of `pair_type` in `row_lists`, whose rows are in the shards `a` and `b`."""
    block_sets = []
    for a_rows, b_rows in row_lists:
        b_side = None if b_rows is None else RowsByLabel.from_shard(b, b_rows)
        block_sets.append(build_pair_blocks(pair_type, RowsByLabel.from_shard(a, a_rows), b_side))
    return PairBlocks.concatenate_blocks(block_sets)


class Bucket(NamedTuple):
    """A partition of the rows. Its pairs are those within `shard_refs`, and between them and `other_shard_refs`."""

    shard_refs: list[ShardRef]
    other_shard_refs: list[ShardRef]

    def create_tasks(self, pair_types: Sequence[int]) -> list[PairTask]:
        """Create a task for the pairs of `pair_types` within each shard, and one for each two shards."""
        shard_pairs: list[tuple[ShardRef, ShardRef | None]] = [(shard_ref, None) for shard_ref in self.shard_refs]
        for index, a_ref in enumerate(self.shard_refs):
            shard_pairs += [(a_ref, b_ref) for b_ref in self.shard_refs[:index] + self.other_shard_refs]
        return [PairTask(a_ref, b_ref, pair_types, scan.DEFAULT_SCAN_CONFIG) for a_ref, b_ref in shard_pairs]

    @property
    def scan_cost(self) -> int:
        """The number of rows that a scan splits: each row once for every shard that it is paired with."""
        row_count = sum(shard_ref.handle.row_count for shard_ref in self.shard_refs)
        other_row_count = sum(shard_ref.handle.row_count for shard_ref in self.other_shard_refs)
        shard_count = len(self.shard_refs)
        return row_count * (shard_count + len(self.other_shard_refs)) + other_row_count * shard_count


def list_shard_refs(table: EncodedTable, row_offset: int = 0) -> list[ShardRef]:
    """List references to the shards of `table`, with row indices that start at `row_offset`."""
    return [
        ShardRef(shard, row_offset + shard_offset)
        for shard, shard_offset in zip(table.shards, table.shard_offsets, strict=False)
    ]


class PairPlanner:
    """A planner of scans over the pairs within `table`, and between it and `other_table`, whose rows are indexed first.

    Initially all rows are in one bucket. That serves any query, but pairs every shard with every other. Once it is
    cheaper, `repartition_if_cheaper` shuffles the rows by the keys of some selected attributes, and the new buckets
    serve every later query that selects those attributes too. No other public method deletes files, and none runs
    a job, except to encode a table whose own shards are needed.
    """

    def __init__(
        self, table: EncodedTable, other_table: EncodedTable | None = None, pair_types: Sequence[int] = PAIR_TYPES
    ) -> None:
        other_table = other_table or replace(table, initial_shards=[], pool=None)
        self._tables = [table, other_table]
        self._pair_types = pair_types
        # The larger table provides the better estimates.
        self.table = table if table.row_count >= other_table.row_count else other_table
        self.row_count = table.row_count + other_table.row_count

        self._row_offsets = [other_table.row_count, 0]
        self._shuffled_buckets: list[Bucket] | None = None
        self.partition_slots: set[int] = set()
        # For each slot, the number of consecutive queries up to now that selected it.
        self._consecutive_query_counts = np.zeros(len(table.layout.key_counts), np.int64)

        within_counts = count_pairs_by_type(table.label_counts, None)
        cross_counts = count_pairs_by_type(table.label_counts, other_table.label_counts)
        self.total_pair_counts = (within_counts + cross_counts) * np.isin(PAIR_TYPES, pair_types)

    @cached_property
    def _unpartitioned_buckets(self) -> list[Bucket]:
        return [Bucket(*map(list_shard_refs, self._tables, self._row_offsets, strict=True))]

    @property
    def current_buckets(self) -> list[Bucket]:
        """The result of the last shuffle, or else one bucket with the tables' own shards."""
        return self._shuffled_buckets or self._unpartitioned_buckets

    def get_reusable_buckets(self, query: PairQuery) -> list[Bucket]:
        """Return the best existing buckets that contain every undiscerned pair of `query`."""
        return self._find_shuffled_buckets(query) or self._unpartitioned_buckets

    def plan_tasks(self, query: PairQuery, buckets: Sequence[Bucket]) -> list[PairTask]:
        """Divide the pairs of `buckets` into tasks of about equal work for `query`, the largest first."""
        tasks = [task for bucket in buckets for task in bucket.create_tasks(self._pair_types)]
        nonempty_tasks = [task for task in tasks if task.pair_counts.any()]
        nonempty_tasks.sort(key=lambda task: -task.pair_counts.sum())
        return _split_into_subtasks(nonempty_tasks, query, self.table.engine)

    def repartition_if_cheaper(self, query: PairQuery) -> list[Bucket]:
        """Shuffle the rows if that makes `query` cheaper, and return buckets that contain all its undiscerned pairs.

        A shuffle deletes the files of the previous one, which invalidates the buckets that were returned before.
        """
        self._record_query(query)
        current_cost = self._estimate_current_cost(query)
        min_repartitioned_cost = (1 + REPARTITION_COST_PER_ROW) * self.row_count
        if query.split_slot_count and current_cost > min_repartitioned_cost:
            max_shard_rows = self._get_max_shard_rows()
            slots = self._rank_partition_slots(query)
            tree = build_partition_tree(self.table, slots, max_shard_rows / self.table.row_count)
            if self._estimate_repartitioned_cost(tree, max_shard_rows) < current_cost:
                self._repartition_rows(tree, max_shard_rows)
        return self.get_reusable_buckets(query)

    def _find_shuffled_buckets(self, query: PairQuery) -> list[Bucket] | None:
        """Return the result of the last shuffle, if it contains every undiscerned pair of `query`."""
        return self._shuffled_buckets if self.partition_slots.issubset(query.selected_slots.tolist()) else None

    def _get_max_shard_rows(self) -> int:
        return self.table.max_shard_rows

    def _estimate_current_cost(self, query: PairQuery) -> int:
        """Return the `Bucket.scan_cost` of `query` without another shuffle. This does not encode the table."""
        if self.table.is_encoded or self._find_shuffled_buckets(query):
            return sum(bucket.scan_cost for bucket in self.get_reusable_buckets(query))
        return int(self._estimate_scan_cost([1.0], self._get_max_shard_rows()))

    def _record_query(self, query: PairQuery) -> None:
        is_selected = np.isin(np.arange(len(self._consecutive_query_counts)), query.selected_slots)
        self._consecutive_query_counts = (self._consecutive_query_counts + 1) * is_selected

    def _rank_partition_slots(self, query: PairQuery) -> np.ndarray:
        """Sort the split slots of `query` so that those most likely to stay selected are first.

        Pruning omits attributes from the strongest to the weakest, and does not soon omit the same one again. So
        recently omitted slots are preferred, and then weak ones.
        """
        weakest_first = query.selected_slots[: query.split_slot_count][::-1]
        return np.asarray(weakest_first[np.argsort(self._consecutive_query_counts[weakest_first], kind="stable")])

    def _estimate_repartitioned_cost(self, tree: PartitionTree, max_shard_rows: int) -> float:
        """Estimate the cost of shuffling by `tree` and scanning the result, in the units of `Bucket.scan_cost`."""
        bucket_fractions = list_bucket_fractions(tree)
        shuffle_cost = REPARTITION_COST_PER_ROW * self.row_count * sum(bucket_fractions)
        return shuffle_cost + self._estimate_scan_cost(bucket_fractions, max_shard_rows)

    def _estimate_scan_cost(self, bucket_fractions: Sequence[float], max_shard_rows: int) -> float:
        """Estimate the total `Bucket.scan_cost` of buckets that have `bucket_fractions` of the rows."""
        bucket_sizes = np.outer([table.row_count for table in self._tables], bucket_fractions)
        row_counts, other_row_counts = bucket_sizes
        shard_counts, other_shard_counts = np.ceil(bucket_sizes / max_shard_rows)
        scan_costs = row_counts * (shard_counts + other_shard_counts) + other_row_counts * shard_counts
        return float(scan_costs.sum())

    def _repartition_rows(self, tree: PartitionTree, max_shard_rows: int) -> None:
        """Replace the current buckets with the result of shuffling both tables by `tree`."""
        self._delete_current_buckets()
        refs_by_bucket, other_refs_by_bucket = (
            repartition_shards(table, row_offset, tree, max_shard_rows / max(table.row_count, 1))
            for table, row_offset in zip(self._tables, self._row_offsets, strict=True)
        )
        self._shuffled_buckets = [
            Bucket(shard_refs, other_shard_refs)
            for shard_refs, other_shard_refs in zip(refs_by_bucket, other_refs_by_bucket, strict=True)
        ]
        self.partition_slots = collect_partition_slots(tree)

    def _delete_current_buckets(self) -> None:
        """Delete the shards that the last shuffle spilled."""
        spilled_names = []
        for bucket in self._shuffled_buckets or ():
            for shard_ref in bucket.shard_refs + bucket.other_shard_refs:
                if shard_ref.provenance:
                    spilled_names += [cast(SpilledShard, shard_ref.handle).arrays.name, shard_ref.provenance.name]
        self.table.engine.spill_store.delete_tables(spilled_names)


def _choose_subtasks_per_core(pair_counts: Sequence[int], query: PairQuery, parallelism: int) -> float:
    """Choose how many subtasks each core runs, for tasks with `pair_counts` pairs."""
    total_pair_count = sum(pair_counts)
    if not query.split_slot_count and query.rectangle_depth != 0:
        return divide_rounding_up(total_pair_count, SWEPT_PAIRS_PER_TASK * parallelism)
    # Every subtask repeats the first few splits, so use as few as load balancing allows.
    if max(pair_counts) > DOMINANT_TASK_FRACTION * total_pair_count:
        return min(TASKS_PER_CORE, divide_rounding_up(total_pair_count, SPLIT_PAIRS_PER_TASK * parallelism))
    return TASKS_PER_CORE


def _split_into_subtasks(tasks: Sequence[PairTask], query: PairQuery, engine: Engine) -> list[PairTask]:
    """Split each of `tasks` into a number of subtasks that is proportional to its pairs."""
    pair_counts = [int(task.pair_counts.sum()) for task in tasks]
    total_pair_count = sum(pair_counts)
    if not tasks or total_pair_count < PARALLEL_PAIRS_THRESHOLD:
        return list(tasks)
    subtasks_per_core = _choose_subtasks_per_core(pair_counts, query, engine.parallelism)
    subtasks = []
    for task, pair_count in zip(tasks, pair_counts, strict=True):
        subtask_count = max(1, round(pair_count / total_pair_count * subtasks_per_core * engine.parallelism))
        subtasks += [replace(task, subtask_index=index, subtask_count=subtask_count) for index in range(subtask_count)]
    return subtasks
