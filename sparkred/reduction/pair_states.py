"""The stored evidence that a reduct is valid, and the criteria that reuse it to count only a batch's pairs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.engine.base import Engine
from sparkred.io.dataset import Dataset, InMemoryPartition, create_dataset
from sparkred.io.lookup import read_values_at, search_sorted_column
from sparkred.options.base import to_exact_fraction
from sparkred.options.model import ReduceOptions
from sparkred.pairs.counter import CompositePairCounter, ExactPairCounter, PrecomputedCount
from sparkred.pairs.guided import GuidedPairCounter
from sparkred.pairs.neighbor_counts import (
    NeighborClassCounter,
    StoredNeighborCounts,
    UpdatedNeighborCounts,
    can_cache_neighbor_counts,
    compute_neighbor_counts,
    update_neighbor_counts,
)
from sparkred.pairs.neighbors import PrecomputedRegions
from sparkred.pairs.projection import create_pair_counter
from sparkred.pairs.sampling import SampledPairCounter
from sparkred.pairs.witnesses import WITNESSES_PER_ATTRIBUTE, WitnessPairs
from sparkred.preprocessing.change_set import ChangeSet
from sparkred.preprocessing.encoder import EncodedTable
from sparkred.reduction.criteria import (
    create_criterion,
    create_neighbor_counter,
    get_counted_pair_types,
    unpack_criterion,
)
from sparkred.reduction.greedy import ReductCriterion, exclude_attribute
from sparkred.reduction.pair_coverage import ExactPairCoverage

# These table and column names are part of the state format.
WITNESSES_TABLE = "witnesses"
PAIR_COUNTS_TABLE = "pair_counts"
NEIGHBOR_COUNTS_TABLE = "neighbours"
CLASSES_TABLE = "classes"
UNDISCERNED_COUNT_COLUMNS = ["labelled_left", "unlabelled_left"]
WITNESS_SCHEMA = pa.schema({"attribute": pa.string(), "row_a": pa.int64(), "row_b": pa.int64()})
PAIR_COUNT_SCHEMA = pa.schema(
    {"attributes": pa.list_(pa.string()), **dict.fromkeys(UNDISCERNED_COUNT_COLUMNS, pa.int64())}
)

# If a batch exceeds this fraction of the retained rows, recounting is no slower than correcting the counts.
MAX_INCREMENTAL_BATCH_FRACTION = 0.2
SMALL_BATCH_ROW_COUNT = 100  # a batch of at most this size is applied incrementally even to a small table
ABSENT_CLASS_INDEX = -1

SubsetPairCounts = tuple[list[str], np.ndarray]  # attribute names, and the pairs of each type that they do not discern


class WitnessPair(NamedTuple):
    """Two rows that `attribute` discerns and no other attribute of the reduct does, which proves it necessary."""

    attribute: str
    row_ids: tuple[int, int]


@dataclass(frozen=True)
class PairStates:
    """The witnesses and counts of a reduct, which an update corrects instead of recomputing.

    Attributes:
        tables: The tables by name, as described in docs/state-format.md. Any of them may be absent.
    """

    tables: Mapping[str, Dataset] = field(default_factory=dict)

    @classmethod
    def from_criterion(
        cls,
        criterion: ReductCriterion,
        table: EncodedTable,
        reduct: list[int],
        options: ReduceOptions,
        neighbor_counts: Dataset | None,
    ) -> Self:
        """Collect the witnesses and counts of `reduct` from the `criterion` of a finished search of `table`.

        A positive region criterion also needs the per-row `neighbor_counts`, which are computed if None.
        """
        pair_coverage, region_criterion = unpack_criterion(criterion)
        tables: dict[str, Dataset] = {}
        if isinstance(pair_coverage, ExactPairCoverage):
            witnesses = _collect_witnesses(pair_coverage, table, reduct)
            pair_counts = _count_undiscerned_by_subset(pair_coverage, table, reduct)
            tables |= cls.from_witnesses_and_counts(witnesses, pair_counts, table.engine).tables
        if region_criterion and len(table.profile.classes):
            # A class without rows is stored as null, so that the label of deleted rows is not kept.
            class_indices = pa.array(np.arange(len(table.profile.classes)), mask=table.label_counts[1:] == 0)
            classes = pa.table({"label": table.profile.classes.take(class_indices)})
            tables[CLASSES_TABLE] = create_dataset(CLASSES_TABLE, classes, table.engine)
            if neighbor_counts is None:
                class_counter = create_class_counter(table, reduct, options)
                neighbor_counts = compute_neighbor_counts(table, class_counter, get_row_id_column(table.dataset))
            tables[NEIGHBOR_COUNTS_TABLE] = neighbor_counts
        return cls(tables)

    @classmethod
    def from_witnesses_and_counts(
        cls, witnesses: Sequence[WitnessPair], pair_counts: Sequence[SubsetPairCounts], engine: Engine
    ) -> Self:
        """Convert `witnesses` and `pair_counts` to their tables."""
        witness_records = [(witness.attribute, *witness.row_ids) for witness in witnesses]
        count_records = [(names, *undiscerned_counts.tolist()) for names, undiscerned_counts in pair_counts]
        tables = {
            WITNESSES_TABLE: _build_arrow_table(WITNESS_SCHEMA, witness_records),
            PAIR_COUNTS_TABLE: _build_arrow_table(PAIR_COUNT_SCHEMA, count_records),
        }
        return cls({name: create_dataset(name, table, engine) for name, table in tables.items()})

    def read_witnesses(self) -> list[WitnessPair]:
        """Read the stored witnesses."""
        records = self._read_records(WITNESSES_TABLE)
        return [WitnessPair(record["attribute"], (record["row_a"], record["row_b"])) for record in records]

    def locate_witnesses(self, retained: Dataset, engine: Engine) -> np.ndarray:
        """Return the [pair, 2] row indices of the stored witnesses whose rows are both in `retained`."""
        row_ids = np.array([witness.row_ids for witness in self.read_witnesses()], np.int64).reshape(-1, 2)
        row_indices, is_retained = search_sorted_column(retained, get_row_id_column(retained), row_ids, engine)
        return np.asarray(row_indices[is_retained.all(axis=1)])

    def read_pair_counts(self) -> list[SubsetPairCounts]:
        """Read the stored attribute subsets, each with the number of pairs of each type that it does not discern."""
        return [
            (record["attributes"], np.array([record[name] for name in UNDISCERNED_COUNT_COLUMNS]))
            for record in self._read_records(PAIR_COUNTS_TABLE)
        ]

    def read_classes(self) -> list[Any]:
        """Read the label of each class index that `neighbor_counts` uses."""
        return [record["label"] for record in self._read_records(CLASSES_TABLE)]

    @property
    def neighbor_counts(self) -> Dataset | None:
        """The number of neighbors of each row by class, under each attribute set of `list_tracked_subsets`.

        Those sets are all attributes, the reduct, and the reduct without each one of its attributes.
        """
        return self.tables.get(NEIGHBOR_COUNTS_TABLE)

    def drop_counts(self) -> PairStates:
        """Return pair states with only the witnesses, so that an update recomputes all counts."""
        return PairStates({name: table for name, table in self.tables.items() if name == WITNESSES_TABLE})

    def cache_tables(self, engine: Engine) -> PairStates:
        """Return the same pair states, cached if they fit in the memory budget of `engine`."""
        return PairStates({name: table.cache_columns(engine) for name, table in self.tables.items()})

    def load_into_memory(self) -> PairStates:
        """Return the same pair states with every partition in memory, independent of any engine or file."""

        def load_table(table: Dataset) -> Dataset:
            partitions = [InMemoryPartition(partition.read(table.schema.names)) for partition in table.partitions]
            return replace(table, partitions=partitions)

        return PairStates({name: load_table(table) for name, table in self.tables.items()})

    def _read_records(self, table_name: str) -> list[dict[str, Any]]:
        """Read the rows of the table `table_name` as dicts. An absent table has no rows."""
        table = self.tables.get(table_name)
        if table is None:
            return []
        return [record for partition in table.partitions for record in partition.read(table.schema.names).to_pylist()]


def _build_arrow_table(schema: pa.Schema, records: Sequence[Sequence[Any]]) -> pa.Table:
    return pa.Table.from_pylist([dict(zip(schema.names, record, strict=True)) for record in records], schema)


def list_tracked_subsets(reduct: Sequence[int], attribute_count: int) -> list[list[int]]:
    """Return the attribute sets whose counts decide whether `reduct` is still a reduct.

    They are all `attribute_count` attributes, the reduct itself, and the reduct without each of its attributes.
    """
    all_attributes = list(range(attribute_count))
    return [all_attributes, list(reduct), *(exclude_attribute(attribute, reduct) for attribute in reduct)]


def count_tracked_subsets(reduct_size: int) -> int:
    """Return how many sets `list_tracked_subsets` returns for a reduct of `reduct_size` attributes."""
    return reduct_size + 2


def create_class_counter(table: EncodedTable, reduct: Sequence[int], options: ReduceOptions) -> NeighborClassCounter:
    """Create a counter of the neighbors of each row of `table` by class, under the tracked subsets of `reduct`."""
    subsets = list_tracked_subsets(reduct, len(table.profile.attributes))
    is_euclidean = options.metric == "euclidean"
    return NeighborClassCounter.from_attribute_sets(table, subsets, to_exact_fraction(options.precision), is_euclidean)


def _count_undiscerned_by_subset(
    pair_coverage: ExactPairCoverage, table: EncodedTable, reduct: list[int]
) -> list[SubsetPairCounts]:
    """Count the undiscerned pairs of the tracked subsets of `reduct`.

    At coverage 1 only the reduct itself is counted, because witnesses show that no smaller set suffices.
    """
    names = table.profile.attribute_names
    subsets = [reduct] if pair_coverage.min_coverage == 1 else list_tracked_subsets(reduct, len(names))
    return [
        ([names[attribute] for attribute in subset], pair_coverage.counter.count_undiscerned(subset))
        for subset in subsets
    ]


def _collect_witnesses(pair_coverage: ExactPairCoverage, table: EncodedTable, reduct: list[int]) -> list[WitnessPair]:
    """Return a few of the witnesses that the search found for each attribute of `reduct`, by row id."""
    attribute_names = []
    row_indices = []  # two for each witness
    for attribute in reduct:
        known_pairs = pair_coverage.counter.find_witnesses(attribute, reduct, allow_scan=False)
        for pair in _select_diverse_pairs(known_pairs.tolist()):
            attribute_names.append(table.profile.attribute_names[attribute])
            row_indices += pair
    row_id_column = get_row_id_column(table.dataset)
    row_ids = read_values_at(table.dataset, [(row_id_column, row_index) for row_index in row_indices], table.engine)
    return [
        WitnessPair(name, (row_ids[2 * index], row_ids[2 * index + 1])) for index, name in enumerate(attribute_names)
    ]


def _select_diverse_pairs(pairs: list[list[int]]) -> list[list[int]]:
    """Select up to `WITNESSES_PER_ATTRIBUTE` of `pairs`, preferring disjoint ones, so that one delete removes few."""
    seen_rows: set[int] = set()
    disjoint_pairs = []
    overlapping_pairs = []
    for pair in sorted({tuple(sorted(pair)) for pair in pairs}):
        if seen_rows.isdisjoint(pair):
            disjoint_pairs.append(list(pair))
        else:
            overlapping_pairs.append(list(pair))
        seen_rows.update(pair)
    return (disjoint_pairs + overlapping_pairs)[:WITNESSES_PER_ATTRIBUTE]


def get_row_id_column(dataset: Dataset) -> str:
    """Return the name of the row id column, which is the last column of `dataset`."""
    return str(dataset.schema.names[-1])


def clip_estimated_counts(undiscerned_counts: np.ndarray, total_counts: np.ndarray) -> np.ndarray:
    """Limit corrected estimates of the undiscerned pairs, so that they leave at least one of `total_counts`."""
    return np.asarray(np.maximum(np.minimum(undiscerned_counts, total_counts - 1), 0))


@dataclass(frozen=True)
class IncrementalCriteria:
    """The criteria that WIDIAR needs for one batch.

    Attributes:
        retained: The criterion on the rows that the batch retains.
        final: The criterion on the table after the batch.
        neighbor_counts: The per-row neighbor counts after the batch, valid only if the reduct does not change.
    """

    retained: ReductCriterion
    final: ReductCriterion
    neighbor_counts: Dataset | None


def create_incremental_criteria(
    change: ChangeSet[EncodedTable],
    pair_states: PairStates,
    witnesses: WitnessPairs,
    options: ReduceOptions,
    reduct: list[int],
    has_new_attributes: bool,
    has_retired_attributes: bool,
    has_estimated_counts: bool,
) -> IncrementalCriteria:
    """Create criteria whose counters start from the `pair_states` of `reduct`, corrected for `change`.

    `witnesses` are the stored ones that `change` retains. If `has_estimated_counts`, the stored counts are estimates,
    although `reduct` is a proven full cover.
    """
    retained = change.retained
    pair_types = get_counted_pair_types(options)
    # An estimate cannot show that a new attribute has no gain, or that a discernible pair remains. And after a large
    # batch, repeating the proof that led to it is faster than counting the batch's pairs.
    if has_estimated_counts and (has_new_attributes or not witnesses or _is_large_batch(change)):
        pair_states = pair_states.drop_counts()
    precomputed_counts = _correct_stored_counts(change, pair_states, options, has_new_attributes)

    retained_pair_counter: ExactPairCounter
    if has_estimated_counts and precomputed_counts:
        ((full_cover, estimated_counts, _),) = precomputed_counts
        table_counter = create_pair_counter(retained, None, pair_types, (), witnesses)
        retained_pair_counter = GuidedPairCounter(table_counter, sample=None)
        estimated_counts = clip_estimated_counts(estimated_counts, retained_pair_counter.total_pair_counts)
        retained_pair_counter.record_full_cover(full_cover, estimated_counts)
    else:
        retained_pair_counter = create_pair_counter(retained, None, pair_types, precomputed_counts, witnesses)

    added_pair_counter = create_pair_counter(change.added, retained, pair_types)
    final_pair_counter: ExactPairCounter = CompositePairCounter(added_pair_counter, retained_pair_counter)
    is_retained_covered = any(count.is_full_cover for count in precomputed_counts)
    if options.coverage == 1 and options.is_guided(change.final.row_count) and not is_retained_covered:
        sample = SampledPairCounter(change.final, options.coverage, options.seed)
        final_pair_counter = GuidedPairCounter(final_pair_counter, sample)

    updated_counts = None
    if not has_new_attributes and not has_retired_attributes:
        updated_counts = _try_update_neighbor_counts(change, pair_states, options, reduct)
    retained_regions: PrecomputedRegions = ()
    final_regions: PrecomputedRegions = ()
    if updated_counts:
        subsets = list_tracked_subsets(reduct, len(retained_pair_counter.attributes))
        retained_regions = list(zip(subsets, updated_counts.retained_totals.T, strict=True))
        final_regions = list(zip(subsets, updated_counts.final_totals.T, strict=True))
    retained_region_counter = create_neighbor_counter(retained, options, retained_regions)
    final_region_counter = create_neighbor_counter(change.final, options, final_regions)

    return IncrementalCriteria(
        retained=create_criterion(retained_pair_counter, retained_region_counter, options),
        final=create_criterion(final_pair_counter, final_region_counter, options),
        neighbor_counts=updated_counts.dataset if updated_counts else None,
    )


def _is_large_batch(change: ChangeSet[EncodedTable]) -> bool:
    """Return whether `change` has so many rows that correcting the stored counts saves no time."""
    batch_row_count = change.added.row_count + change.removed.row_count
    return batch_row_count > max(MAX_INCREMENTAL_BATCH_FRACTION * change.retained.row_count, SMALL_BATCH_ROW_COUNT)


def _correct_stored_counts(
    change: ChangeSet[EncodedTable], pair_states: PairStates, options: ReduceOptions, has_new_attributes: bool
) -> list[PrecomputedCount]:
    """Return the counts of `pair_states` for `change.retained`, by subtracting the pairs that have a removed row."""
    removed_pair_counter = create_pair_counter(change.removed, change.retained, get_counted_pair_types(options))
    attribute_indices = {name: index for index, name in enumerate(change.retained.profile.attribute_names)}
    precomputed_counts = []
    for names, undiscerned_counts in pair_states.read_pair_counts():
        if not all(name in attribute_indices for name in names):  # the subset has a retired attribute
            continue
        subset = [attribute_indices[name] for name in names]
        if undiscerned_counts.any():
            undiscerned_counts = undiscerned_counts - removed_pair_counter.count_undiscerned(subset)
        # At coverage 1 the subset is the reduct, whose undiscerned pairs only a new attribute could discern.
        misses_no_pair = not undiscerned_counts.any() or (options.coverage == 1 and not has_new_attributes)
        precomputed_counts.append(PrecomputedCount(subset, undiscerned_counts, misses_no_pair))
    return precomputed_counts


def _try_update_neighbor_counts(
    change: ChangeSet[EncodedTable], pair_states: PairStates, options: ReduceOptions, reduct: list[int]
) -> UpdatedNeighborCounts | None:
    """Correct the neighbor counts of `pair_states` for `change`. Return None if absent, or if a recount is better."""
    retained = change.retained
    classes = retained.profile.classes
    if pair_states.neighbor_counts is None or not len(classes):
        return None
    class_counter = create_class_counter(retained, reduct, options)
    slice_count = len(class_counter.slice_table(retained))  # each slice returns counts for every added row
    if _is_large_batch(change):
        return None
    if not can_cache_neighbor_counts(change.added, count_tracked_subsets(len(reduct)), slice_count):
        return None

    stored_classes = pa.array(pair_states.read_classes(), classes.type)
    new_class_indices = pc.index_in(stored_classes, classes).fill_null(ABSENT_CLASS_INDEX).to_numpy()
    row_id_column = get_row_id_column(retained.dataset)
    row_id_chunks = [partition.read([row_id_column])[0].to_numpy() for partition in change.removed.dataset.partitions]
    removed_row_ids = np.sort(np.concatenate([np.empty(0, np.int64), *row_id_chunks]))
    # For each removed row, the number of retained rows that precede it.
    removal_positions, _ = search_sorted_column(retained.dataset, row_id_column, removed_row_ids, retained.engine)
    stored_counts = StoredNeighborCounts(pair_states.neighbor_counts, new_class_indices, removal_positions)
    return update_neighbor_counts(stored_counts, class_counter, reduct, change, row_id_column)
