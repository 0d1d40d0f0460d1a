"""Search for a reduct of low total cost: greedy selection by progress per cost, and then local search.

The local search tests many sets, so most of it runs on pairs in memory: all pairs of a small table, or a sample. Its
limits are counts that depend only on the size of the table, so the result is the same on every engine.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from sparkred.model.costs import AttributeCosts
from sparkred.options.base import to_exact_fraction
from sparkred.options.model import MAX_EXACT_SEARCH_ROWS, ReduceOptions
from sparkred.pairs.blocks import count_pairs_by_type
from sparkred.pairs.counter import PairCounter
from sparkred.pairs.sampling import SampledPairCounter
from sparkred.preprocessing.encoder import EncodedTable
from sparkred.reduction.criteria import create_exact_criterion, select_forward_on_sample, unpack_criterion
from sparkred.reduction.greedy import GreedyResult, GreedyStep, ReductCriterion, prune_redundant
from sparkred.reduction.pair_coverage import ExactPairCoverage, PairCoverage, SampledPairCoverage
from sparkred.results.tradeoff import TradeoffPoint

TRADEOFF_COVERAGES = (0.8, 0.9, 0.95, 0.99, 0.999, 0.9999)
MAX_CACHED_BITS = 1 << 28  # pairs times attributes; a larger table is sampled
# The limits on the tests of sets in one local search, and on the bits or rows that they read in total.
MAX_MEMORY_TESTS = 2048
MAX_TESTED_BITS = 1 << 37
MAX_TABLE_TESTS = 256
MAX_TESTED_ROWS = 1 << 22


def select_forward_by_cost(
    costs: AttributeCosts, criterion: ReductCriterion, initial_attributes: Sequence[int], excluded: Sequence[int] = ()
) -> tuple[list[int], list[GreedyStep]]:
    """Like `select_forward`, but add the best attribute of the group with the most progress per marginal cost.

    The attributes of a group are assumed to progress independently. Those in `excluded` are never added.
    """
    selected = list(initial_attributes)
    while not criterion.is_satisfied(selected):
        progress = criterion.compute_progress(selected)
        progress[list(excluded)] = 0
        candidates = np.flatnonzero(progress)
        if not len(candidates):
            break
        remainders = np.ones(len(progress))
        np.multiply.at(remainders, costs.group_indices, 1 - progress)
        group_progress = np.maximum(1 - remainders[costs.group_indices], progress)
        cost_ratios = costs.compute_marginal_costs(selected)[candidates] / group_progress[candidates]
        selected.append(int(candidates[np.lexsort((-progress[candidates], cost_ratios))[0]]))
    return selected, [GreedyStep(attribute) for attribute in selected[len(initial_attributes) :]]


@dataclass
class CostSearch:
    """Finds a cheap reduct for `criterion` that contains `required`, and counts its tests of sets in `test_count`."""

    criterion: ReductCriterion
    costs: AttributeCosts
    required: Sequence[int]
    test_count: int = 0

    def repair_set(self, initial_attributes: Sequence[int], excluded: Sequence[int] = ()) -> list[int]:
        """Add to `initial_attributes` by progress per cost, and then prune the most expensive attributes first."""
        selected, steps = select_forward_by_cost(self.costs, self.criterion, initial_attributes, excluded)
        self.test_count += len(steps) + 1
        return self._prune_set(selected, self.required)

    def find_reduct(self, initial_sets: Sequence[Sequence[int]], max_test_count: int) -> list[int]:
        """Repair each of `initial_sets`, and improve the cheapest until no move helps or the tests are used up."""
        starts = [list(dict.fromkeys([*self.required, *attributes])) for attributes in initial_sets]
        best_set = min(map(self.repair_set, starts), key=self._compute_rank)
        neighbors = self._iter_neighbors(best_set)
        while self.test_count < max_test_count and (neighbor := next(neighbors, None)) is not None:
            if self._compute_rank(neighbor) < self._compute_rank(best_set):
                best_set = neighbor
                neighbors = self._iter_neighbors(best_set)
        return best_set

    def _compute_rank(self, selected: Sequence[int]) -> tuple[bool, float, int]:
        return not self.criterion.is_satisfied(selected), self.costs.compute_total_cost(selected), len(selected)

    def _prune_set(self, selected: list[int], paid_attributes: Collection[int]) -> list[int]:
        """Prune `selected` in descending order of each attribute's share of its group's cost, and keep its order."""
        self.test_count += len(selected)
        groups = self.costs.group_indices
        member_counts = np.maximum(np.bincount(groups[selected], minlength=len(groups)), 1)
        cost_shares = self.costs.compute_marginal_costs(paid_attributes) / member_counts[groups]
        ordered = sorted(selected, key=lambda attribute: (-cost_shares[attribute], groups[attribute]))
        reduct = prune_redundant(self.criterion, ordered, self.required)
        return [attribute for attribute in selected if attribute in reduct]

    def _iter_neighbors(self, selected: list[int]) -> Iterator[list[int]]:
        """Yield the reducts that result from replacing one group of `selected`, and then from adding one group."""
        groups = self.costs.group_indices
        group_costs = self.costs.compute_marginal_costs(self.required)
        avoidable_cost = self.costs.compute_total_cost(selected) - self.costs.compute_total_cost(self.required)
        for group in sorted(set(groups[selected].tolist()), key=lambda group: (-group_costs[group], group)):
            if group_costs[group]:
                members = np.flatnonzero(groups == group).tolist()
                yield self.repair_set([attribute for attribute in selected if attribute not in members], members)
        for group in sorted(set(groups.tolist()), key=lambda group: (group_costs[group], group)):
            added = [attribute for attribute in np.flatnonzero(groups == group).tolist() if attribute not in selected]
            if added and group_costs[group] < avoidable_cost:
                yield self._prune_set([*selected, *added], [*self.required, *added])


def measure_steps(criterion: ReductCriterion, reduct: Sequence[int], initial: Collection[int]) -> list[GreedyStep]:
    """Return the step of each attribute of `reduct` that is not among the `initial` ones, which must come first."""
    pair_coverage, region_criterion = unpack_criterion(criterion)
    steps = []
    for index, attribute in enumerate(reduct):
        if attribute in initial:
            continue
        selected = reduct[: index + 1]
        region_size = region_criterion.compute_region_size(selected) if region_criterion else None
        if pair_coverage is None:
            steps.append(GreedyStep(attribute, positive_row_count=region_size))
            continue
        counter = pair_coverage.counter
        undiscerned_counts = counter.count_undiscerned(selected)
        gain = sum(pair_coverage.scale_to_population(counter.count_undiscerned(reduct[:index]) - undiscerned_counts))
        discerned_counts = pair_coverage.scale_to_population(counter.total_pair_counts - undiscerned_counts)
        steps.append(GreedyStep(attribute, gain, discerned_counts, region_size, pair_coverage.is_estimate))
    return steps


def find_cheap_reduct(
    table: EncodedTable,
    criterion: ReductCriterion,
    costs: AttributeCosts,
    options: ReduceOptions,
    keep: Sequence[int],
    required: Sequence[int],
) -> tuple[ReductCriterion, GreedyResult]:
    """Find a cheap reduct of `table` that contains `required`, and alternatives that need only contain `keep`.

    Returns:
        The criterion that the reduct satisfies, which is `criterion` unless the search is guided, and the result.
    """
    if not isinstance(criterion, PairCoverage):
        reduct = CostSearch(criterion, costs, required).find_reduct([[]], _get_max_test_count(criterion, table))
        return criterion, GreedyResult(reduct, measure_steps(criterion, reduct, required))

    is_guided = options.is_guided(table.row_count)
    pair_count = int(count_pairs_by_type(table.label_counts, None).sum())
    is_sampled = is_guided or pair_count * len(costs.by_attribute) > MAX_CACHED_BITS
    counter = SampledPairCounter(table, options.coverage, options.seed) if is_sampled else PairCounter(table)
    if isinstance(counter, PairCounter):
        counter.cache_all_pairs()
    # This criterion takes the pairs in memory for the whole table, without a confidence bound.
    proposal_criterion = PairCoverage(counter, to_exact_fraction(options.coverage), normalize_gains=False)
    max_test_count = _get_max_test_count(proposal_criterion, table)

    cheap_sets = [list(keep)]
    coverage_class = SampledPairCoverage if is_sampled else PairCoverage
    for coverage in [*(level for level in TRADEOFF_COVERAGES if level < options.coverage), options.coverage]:
        level_criterion = coverage_class(counter, to_exact_fraction(coverage), normalize_gains=False)
        if level_criterion.is_satisfied(counter.attributes):  # A sample cannot prove a coverage close to 1.
            cheap_sets.append(CostSearch(level_criterion, costs, keep).find_reduct(cheap_sets, max_test_count))
    reduct = CostSearch(proposal_criterion, costs, required).find_reduct(cheap_sets, max_test_count)
    reporting_criterion = criterion if is_sampled and not is_guided else level_criterion

    if isinstance(counter, SampledPairCounter):
        if options.coverage == 1 and table.pool:  # The pool is on the driver, and has far more of the rare pairs.
            pool_criterion = create_exact_criterion(table.pool.table, options)
            reduct = CostSearch(pool_criterion, costs, required).find_reduct([reduct], MAX_TABLE_TESTS)
        if is_guided:
            select = partial(select_forward_by_cost, costs)
            criterion, reduct, _ = select_forward_on_sample(counter, options, reduct, select)
        reduct = CostSearch(criterion, costs, required).find_reduct([reduct], _get_max_test_count(criterion, table))
    alternatives = [_measure_point(reporting_criterion, costs, table, selected) for selected in cheap_sets[1:]]
    steps = measure_steps(reporting_criterion, reduct, required)
    return criterion, GreedyResult(reduct, steps, alternatives=alternatives)


def _get_max_test_count(criterion: ReductCriterion, table: EncodedTable) -> int:
    """Return how many sets a local search may test against `criterion`, which counts in memory or scans `table`."""
    if isinstance(criterion, ExactPairCoverage):
        if criterion.min_coverage == 1 and table.row_count <= MAX_EXACT_SEARCH_ROWS:
            return MAX_TABLE_TESTS  # Few pairs remain, and one scan for witnesses serves several tests.
    elif isinstance(criterion, PairCoverage):
        bit_count = int(criterion.counter.total_pair_counts.sum()) * len(criterion.counter.attributes)
        return min(MAX_MEMORY_TESTS, MAX_TESTED_BITS // max(bit_count, 1))
    return min(MAX_TABLE_TESTS, MAX_TESTED_ROWS // max(table.row_count, 1))


def _measure_point(
    criterion: PairCoverage, costs: AttributeCosts, table: EncodedTable, selected: list[int]
) -> TradeoffPoint:
    """Return the names and cost of `selected`, and its coverage of the pair type in which that is lowest."""
    missed_fractions = criterion.count_missed_pairs(selected) / np.maximum(criterion.count_discernible(), 1)
    names = [table.profile.attribute_names[attribute] for attribute in selected]
    return TradeoffPoint(names, costs.compute_total_cost(selected), float(1 - missed_fractions.max()))
