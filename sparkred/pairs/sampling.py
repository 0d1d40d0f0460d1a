"""Count pairs on a seeded random sample of each pair type.

Rows are drawn by their position in an ordering by label and content hash. So the sample does not depend on the order of
the input rows, the partitioning or the engine.
"""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from sparkred.engine.memory import SAMPLED_ROWS_FRACTION
from sparkred.pairs.blocks import LABELED_PAIRS, PAIR_TYPES, count_pairs_by_type, divide_rounding_up
from sparkred.pairs.counter import PairCounter
from sparkred.pairs.kernels.collect import COLLECTED_COUNTER, SKIPPED_COUNTER
from sparkred.pairs.scan import get_filled_bits
from sparkred.pairs.signatures import PairCounts, SignatureCache, SignatureChunk, compute_signatures
from sparkred.pairs.witnesses import WitnessPairs, find_cached_witnesses
from sparkred.preprocessing.encoder import EncodedTable, RowPool
from sparkred.preprocessing.sampling import DrawnRows, HashOrderSampler
from sparkred.preprocessing.shard import Shard

# Draws are processed in whole batches of this size, so that the memory budget does not affect the sample.
DRAW_BATCH_SIZE = 4096
# The limits on the pairs that are drawn of each type.
MIN_DRAWS = 1 << 17
MAX_DRAWS = 1 << 23
MAX_SAMPLE_BITS = 1 << 29  # Draws times slots.
TARGET_UNDISCERNED_DRAWS = 500  # Expected at the requested coverage. More of them give a tighter confidence bound.
MAX_PAIRING_ROTATIONS = 16
BATCHES_PER_CHUNK = 128  # Including rotated ones. This bounds the temporary arrays.
EXAMPLE_ROW_COUNT = 4096
DOMINANCE_BLOCK_WORDS = 1024  # Signatures are compared in blocks, because the first refutes most candidates.


def _draw_pairs(pair_type: int, label_counts: np.ndarray, draw_count: int, seed: int) -> np.ndarray:
    """Draw `draw_count` independent, uniform pairs of `pair_type`, as [pair, 2] positions for `HashOrderSampler`."""
    rng = np.random.default_rng([seed, pair_type])
    unlabeled_count = label_counts[0]
    if pair_type != LABELED_PAIRS:
        first_positions = rng.integers(unlabeled_count, size=draw_count)
        second_positions = rng.integers(unlabeled_count - 1, size=draw_count)
        second_positions += second_positions >= first_positions  # Skip the first row.
        return np.stack([first_positions, second_positions], axis=1)

    # Draw the first row's class in proportion to its pairs with other classes, and the second row from those classes.
    class_sizes = label_counts[1:]
    class_offsets = np.cumsum(class_sizes) - class_sizes
    class_weights = class_sizes * float(class_sizes.sum()) - class_sizes.astype(float) ** 2
    classes = rng.choice(len(class_sizes), draw_count, p=class_weights / class_weights.sum())
    first_positions = class_offsets[classes] + rng.integers(class_sizes[classes])
    second_positions = rng.integers(class_sizes.sum() - class_sizes[classes])
    second_positions += class_sizes[classes] * (second_positions >= class_offsets[classes])  # Skip the first class.
    order = np.argsort(classes, kind="stable")  # Within a class, rotating the second rows keeps the pairs uniform.
    return np.asarray(unlabeled_count + np.stack([first_positions, second_positions], axis=1)[order])


def _scale_positions(positions: np.ndarray, label_counts: np.ndarray, pool_label_counts: np.ndarray) -> np.ndarray:
    """Map `positions` in a table with `label_counts` to positions with the same labels in its pool."""
    label_offsets = np.cumsum(label_counts) - label_counts
    pool_label_offsets = np.cumsum(pool_label_counts) - pool_label_counts
    labels = np.searchsorted(label_offsets, positions, "right") - 1
    scaled_ranks = (positions - label_offsets[labels]) * pool_label_counts[labels] // label_counts[labels]
    return np.asarray(pool_label_offsets[labels] + scaled_ranks)


def _rotate_pairings(row_pairs: np.ndarray, rotation_count: int) -> np.ndarray:
    """Form `rotation_count` times as many pairs from the same rows, by rotating the second rows within each batch.

    The pairs are not independent, so they can guide the selection of attributes, but give no confidence bound.
    """
    batches = row_pairs.reshape(-1, DRAW_BATCH_SIZE, 2)
    rotations = [
        np.stack([batches[..., 0], np.roll(batches[..., 1], shift, axis=1)], axis=2) for shift in range(rotation_count)
    ]
    return np.stack(rotations, axis=1).reshape(-1, 2)


class _Draws(NamedTuple):
    """Some drawn pairs of one type."""

    pair_type: int
    shard_rows: np.ndarray  # [pair, 2], in `DrawnRows.shard`
    positions: np.ndarray  # [pair, 2]


def _compare_rotated_pairs(
    table: EncodedTable, drawn: DrawnRows, rotation_count: int, with_row_pairs: bool, draws: _Draws
) -> tuple[SignatureChunk, int, int]:
    """Compare the pairs in `rotation_count` rotations of `draws`, whose rows `drawn` has.

    Returns:
        The signatures of the discernible pairs, the number of all pairs, and that of the indiscernible ones.
    """
    # A rotation can pair two rows of one class, or an unlabeled row with itself.
    group_ids = drawn.shard.labels[draws.shard_rows] if draws.pair_type == LABELED_PAIRS else draws.positions
    first_groups, second_groups = _rotate_pairings(group_ids, rotation_count).T
    row_pairs = _rotate_pairings(draws.shard_rows.astype(np.uint32), rotation_count)
    row_pairs = row_pairs.compress(first_groups != second_groups, axis=0)
    signatures = compute_signatures(table, drawn.shard, row_pairs, with_row_pairs)
    table_row_pairs = None
    if with_row_pairs:
        table_indices = drawn.table_indices.astype(np.min_scalar_type(-table.row_count))
        table_row_pairs = table_indices.take(signatures.row_pairs[: signatures.counters[COLLECTED_COUNTER]])
    chunk = SignatureChunk(draws.pair_type, get_filled_bits(signatures), row_pairs=table_row_pairs)
    return chunk, len(row_pairs), int(signatures.counters[SKIPPED_COUNTER])


def _choose_sample_size(table: EncodedTable, coverage: float, max_population: int) -> tuple[int, int]:
    """Return how many pairs to draw of each type (labeled or unlabeled), and the count for `_rotate_pairings`.

    Each rotation pairs the drawn rows differently, which adds pairs without reading more rows. Below a `coverage` of 1
    the pairs must be independent for a confidence bound, so the rotation count is 1. `max_population` is the table's
    pair count of the more numerous type.
    """
    max_pair_count = MAX_SAMPLE_BITS // len(table.layout.key_counts)
    if coverage == 1:
        requested_draws = MIN_DRAWS
    else:
        requested_draws = max(2 * MIN_DRAWS, math.ceil(TARGET_UNDISCERNED_DRAWS / (1 - coverage)))
    batch_count = divide_rounding_up(min(requested_draws, MAX_DRAWS, max_pair_count), DRAW_BATCH_SIZE)
    draw_count = batch_count * DRAW_BATCH_SIZE
    if coverage != 1:
        return draw_count, 1
    rotation_count = min(MAX_PAIRING_ROTATIONS, max_pair_count // draw_count, max_population // draw_count)
    return draw_count, max(1, rotation_count)


def _choose_draws_per_fetch(table: EncodedTable, draw_count: int, pair_type_count: int) -> int:
    """Return the number of draws of each pair type whose rows fit in the driver's memory together."""
    max_row_count = table.engine.budget.get_available_bytes(SAMPLED_ROWS_FRACTION) // table.layout.row_bytes
    if table.row_count <= max_row_count:
        return draw_count
    rows_per_batch = 2 * pair_type_count * DRAW_BATCH_SIZE
    return DRAW_BATCH_SIZE * max(1, max_row_count // rows_per_batch)


class SampledPairCounter:
    """A counter with the counting methods of `PairCounter`, over a sample of the pairs of `table`.

    The constructor draws the sample with `seed`, large enough to test `coverage`.

    Attributes:
        table: The table that was sampled.
        example_rows: A few of the sampled rows, unless the table has no pairs.
        population_pair_counts: The number of pairs of each type in the table.
        total_pair_counts: The number of pairs of each type in the sample.
    """

    example_rows: Shard

    def __init__(self, table: EncodedTable, coverage: float, seed: int) -> None:
        self.table = table
        self.attributes = range(len(table.layout.slots))
        self.population_pair_counts = count_pairs_by_type(table.label_counts, None)
        self.total_pair_counts = np.zeros(len(PAIR_TYPES), np.int64)
        self.indiscernible_counts = np.zeros(len(PAIR_TYPES), np.int64)
        chunks = self._draw_signatures(coverage, seed)
        self._signature_cache = SignatureCache(frozenset(), [[chunk] for chunk in chunks], self.indiscernible_counts)
        self._pair_counts_by_set: dict[frozenset[int], PairCounts] = {}

    def _draw_signatures(self, coverage: float, seed: int) -> list[SignatureChunk]:
        """Draw the sample, add it to `total_pair_counts` and `indiscernible_counts`, and return its signatures."""
        table = self.table
        draw_count, rotation_count = _choose_sample_size(table, coverage, int(self.population_pair_counts.max()))
        pair_types = [pair_type for pair_type in PAIR_TYPES if self.population_pair_counts[pair_type]]
        if not pair_types:
            return []
        pool = table.pool if coverage == 1 else None  # A confidence bound needs independent draws from all rows.
        source = pool.table if pool else table
        sampler = HashOrderSampler(source)
        positions = np.stack([_draw_pairs(pair_type, table.label_counts, draw_count, seed) for pair_type in pair_types])
        if pool:
            positions = _scale_positions(positions, table.label_counts, source.label_counts)
        draws_per_fetch = _choose_draws_per_fetch(source, draw_count, len(pair_types))

        chunk_size = DRAW_BATCH_SIZE * max(1, BATCHES_PER_CHUNK // rotation_count)
        draw_slices = [slice(start, start + chunk_size) for start in range(0, draws_per_fetch, chunk_size)]

        chunks = []
        for start in range(0, draw_count, draws_per_fetch):
            fetched_positions = positions[:, start : start + draws_per_fetch]
            drawn = sampler.draw_rows(fetched_positions)
            if pool:
                drawn = drawn._replace(table_indices=pool.table_indices[drawn.table_indices])
            tasks = [
                _Draws(pair_type, drawn.shard_indices[index, draw_slice], fetched_positions[index, draw_slice])
                for index, pair_type in enumerate(pair_types)
                for draw_slice in draw_slices
                if draw_slice.start < fetched_positions.shape[1]
            ]
            compare_pairs = partial(_compare_rotated_pairs, table, drawn, rotation_count, coverage == 1)
            for chunk, pair_count, indiscernible_count in source.engine.map_on_driver(
                compare_pairs, tasks, "Comparing pairs"
            ):
                chunks.append(chunk)
                self.total_pair_counts[chunk.pair_type] += pair_count
                self.indiscernible_counts[chunk.pair_type] += indiscernible_count
        row_count = drawn.shard.row_count
        self.example_rows = drawn.shard.take_rows(np.arange(0, row_count, 1 + row_count // EXAMPLE_ROW_COUNT))
        return chunks

    def compute_pair_counts(self, selected_attributes: Collection[int]) -> PairCounts:
        """Count the sampled pairs that `selected_attributes` do not discern, and the gain of every other attribute."""
        selected_set = frozenset(selected_attributes)
        if selected_set not in self._pair_counts_by_set:
            counts = self._signature_cache.compute_pair_counts(selected_set, self.table)
            self._pair_counts_by_set[selected_set] = counts
        return self._pair_counts_by_set[selected_set]

    def count_indiscernible(self) -> np.ndarray:
        """Return the number of sampled pairs of each type that no attribute discerns."""
        return np.asarray(self.indiscernible_counts)

    def count_undiscerned(self, selected_attributes: Collection[int]) -> np.ndarray:
        """Return the number of sampled pairs of each type that none of `selected_attributes` discerns."""
        return self.compute_pair_counts(selected_attributes).undiscerned_counts

    def estimate_indiscernible(self) -> np.ndarray:
        """Estimate the number of pairs of each type in the whole table that no attribute discerns."""
        indiscernible_fractions = self.indiscernible_counts / np.maximum(self.total_pair_counts, 1)
        return np.asarray(np.floor(indiscernible_fractions * self.population_pair_counts), np.int64)

    def find_witnesses(self, selected_attributes: Sequence[int]) -> WitnessPairs:
        """Find a few sampled witnesses of each of `selected_attributes`. The coverage must be 1."""
        return find_cached_witnesses(self._signature_cache, selected_attributes, self.table)

    def find_dominator(self, attribute: int, candidates: Collection[int]) -> int | None:
        """Return one of `candidates` that discerns every sampled pair that `attribute` does, or None.

        Of several, the one that discerns the fewest pairs is returned, because a copy discerns no others.
        """
        slots = self.table.layout.slots
        dominators = np.array(sorted(candidates), int)
        for (chunk,) in self._signature_cache.chunks_by_task:
            bits = chunk.load_bits()
            for start in range(0, len(bits), DOMINANCE_BLOCK_WORDS):
                block = bits[start : start + DOMINANCE_BLOCK_WORDS]
                missed_bits = block[:, slots[attribute], None] & ~block[:, slots[dominators]]
                dominators = dominators[~missed_bits.any(axis=0)]
                if not len(dominators):
                    return None
        discerned_counts = self.compute_pair_counts([]).gains.sum(axis=0)
        return min(dominators.tolist(), key=discerned_counts.item, default=None)


class PoolPairCounter(PairCounter):
    """A counter of all pairs of the rows in `pool`, which are a far larger sample than that of `SampledPairCounter`.

    Attributes:
        population_pair_counts: The number of pairs of each type in the whole table.
    """

    def __init__(self, pool: RowPool) -> None:
        super().__init__(pool.table)
        self.population_pair_counts = count_pairs_by_type(pool.population_label_counts, None)
