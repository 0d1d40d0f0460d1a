"""Create the criterion of a reduction method, based on exact counts or on a sample of pairs."""

import logging
from collections.abc import Callable, Sequence
from fractions import Fraction

from sparkred.options.base import to_exact_fraction
from sparkred.options.methods import PAIR_TYPE_NAMES
from sparkred.options.model import ReduceOptions
from sparkred.pairs.counter import ExactPairCounter, PairCounter
from sparkred.pairs.guided import GuidedPairCounter
from sparkred.pairs.neighbors import PositiveRegionCounter, PrecomputedRegions
from sparkred.pairs.projection import ProjectedPairCounter
from sparkred.pairs.sampling import PoolPairCounter, SampledPairCounter
from sparkred.preprocessing.encoder import EncodedTable, RowPool
from sparkred.reduction.greedy import GreedyStep, ReductCriterion, select_forward
from sparkred.reduction.pair_coverage import ExactPairCoverage, PairCoverage, SampledPairCoverage
from sparkred.reduction.positive_region import PositiveRegionCriterion, SemiPCriterion

logger = logging.getLogger(__name__)


def get_counted_pair_types(options: ReduceOptions) -> list[int]:
    """Return the indices of the pair types (labeled, unlabeled) that the method in `options` must discern."""
    return [PAIR_TYPE_NAMES.index(name) for name in options.method_spec.pair_types]


def create_neighbor_counter(
    table: EncodedTable, options: ReduceOptions, precomputed_regions: PrecomputedRegions = ()
) -> PositiveRegionCounter:
    """Create a counter of positive regions in `table`, whose cache starts with `precomputed_regions`."""
    is_euclidean = options.metric == "euclidean"
    return PositiveRegionCounter(table, to_exact_fraction(options.precision), is_euclidean, precomputed_regions)


def create_criterion(
    pair_counter: ExactPairCounter, region_counter: PositiveRegionCounter, options: ReduceOptions
) -> ReductCriterion:
    """Create the criterion of the method in `options` from `pair_counter`, `region_counter` or both.

    Counters are lazy, so the one that a method does not use costs nothing.
    """
    method = options.method_spec
    region_criterion = PositiveRegionCriterion(region_counter)
    if not method.pair_types:
        return region_criterion
    pair_coverage = ExactPairCoverage(pair_counter, to_exact_fraction(options.coverage), method.normalizes_gain)
    if method.preserves_positive_region:
        return SemiPCriterion(region_criterion, pair_coverage)
    return pair_coverage


def create_exact_criterion(table: EncodedTable, options: ReduceOptions) -> ReductCriterion:
    """Create the criterion of the method in `options`, based on exact counts over `table`."""
    pair_counter = PairCounter(table, pair_types=get_counted_pair_types(options))
    return create_criterion(pair_counter, create_neighbor_counter(table, options), options)


def _create_sampled_coverage(
    counter: SampledPairCounter | PoolPairCounter, options: ReduceOptions
) -> SampledPairCoverage:
    return SampledPairCoverage(counter, to_exact_fraction(options.coverage), options.method_spec.normalizes_gain)


def create_sampled_criterion(table: EncodedTable, options: ReduceOptions) -> SampledPairCoverage:
    """Create the pair coverage criterion of `options`, based on a seeded sample of the pairs of `table`."""
    return _create_sampled_coverage(SampledPairCounter(table, options.coverage, options.seed), options)


def _get_useful_pool(sample: SampledPairCounter) -> RowPool | None:
    """Return the pool of the sampled table, unless `sample` shows that even all attributes leave very many pairs."""
    return None if sample.count_indiscernible().any() else sample.table.pool


def create_guided_criterion(sample: SampledPairCounter, options: ReduceOptions) -> ExactPairCoverage:
    """Create the exact criterion of `options` at coverage 1, which uses `sample` to avoid passes over its table."""
    pool = _get_useful_pool(sample)
    if not pool:
        logger.debug("Proof plan: all columns, because the table is small, or has many duplicate or conflicting rows.")
    table_counter = ProjectedPairCounter(sample.table) if pool else PairCounter(sample.table)
    return ExactPairCoverage(GuidedPairCounter(table_counter, sample), Fraction(1), options.method_spec.normalizes_gain)


def select_forward_on_sample(
    sample: SampledPairCounter,
    options: ReduceOptions,
    initial_attributes: Sequence[int],
    select: Callable[[ReductCriterion, Sequence[int]], tuple[list[int], list[GreedyStep]]] = select_forward,
) -> tuple[ReductCriterion, list[int], list[GreedyStep]]:
    """Extend `initial_attributes` by `select` until `sample` proves the coverage, or has no pair left to discern.

    At coverage 1, the selection then continues on all pairs of the table's pool.

    Returns:
        The criterion with which the search must continue, the selected attributes, and the steps. The criterion is
        the sampled one if it proves the coverage, and otherwise an exact one.
    """
    sampled_criterion = _create_sampled_coverage(sample, options)
    selected, steps = select(sampled_criterion, initial_attributes)
    if sampled_criterion.is_satisfied(selected):
        return sampled_criterion, selected, steps
    if options.coverage < 1:
        logger.info(
            "The sample cannot prove --coverage %s, so pairs are counted exactly, which takes longer.", options.coverage
        )
        return create_exact_criterion(sample.table, options), selected, steps
    if pool := _get_useful_pool(sample):
        selected, pool_steps = select(_create_sampled_coverage(PoolPairCounter(pool), options), selected)
        steps += pool_steps
    return create_guided_criterion(sample, options), selected, steps


def unpack_criterion(criterion: ReductCriterion) -> tuple[PairCoverage | None, PositiveRegionCriterion | None]:
    """Split `criterion` into its pair coverage part and its positive region part. A part that it lacks is None."""
    if isinstance(criterion, SemiPCriterion):
        return criterion.pair_coverage, criterion.region_criterion
    pair_coverage = criterion if isinstance(criterion, PairCoverage) else None
    region_criterion = criterion if isinstance(criterion, PositiveRegionCriterion) else None
    return pair_coverage, region_criterion
