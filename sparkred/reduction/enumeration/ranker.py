"""Find the core of a table, and rank its reducts by weight. They are the minimal hitting sets of its signatures."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparkred.pairs.minimal_signatures import MinimalSignatureFinder
from sparkred.reduction.enumeration.hitting_sets import (
    STEPS_PER_SORTED_SUBSET,
    SearchBudget,
    compute_weight_lower_bound,
    create_problem,
    find_min_weight_hitting_sets,
    find_nearby_hitting_sets,
)
from sparkred.reduction.enumeration.kernels import INFINITE_WEIGHT, HittingSetProblem
from sparkred.reduction.enumeration.local_search import LocalSearch, create_local_search
from sparkred.reduction.enumeration.subsets import create_subset, create_weight_bound, merge_subsets
from sparkred.reduction.enumeration.verifier import CandidateVerifier
from sparkred.reduction.enumeration.weights import AttributeWeights
from sparkred.reduction.pair_coverage import ExactPairCoverage

INITIAL_STEP_COUNT = 1 << 26  # for each search of the first round
STEPS_PER_LISTED_REDUCT = 1 << 15  # A long list gets more steps, because an interrupted search starts again.
# After a solution is refuted, the next search returns more than are needed, so that it yields more signatures.
BATCH_GROWTH_FACTOR = 8
MAX_BATCH_SIZE = 4096
LIST_STEP_DIVISOR = 4  # Local search spends this many times fewer steps on the list than on its first reduct.
SearchGoal = tuple[int, np.ndarray]  # the number of reducts to find, and a weighted subset that they may not sort after


@dataclass(frozen=True)
class ReductRanking:
    """The lowest-weight reducts that a search found, and what it proved about them.

    Attributes:
        reducts: The reducts in sort order, as weighted subsets.
        is_first_optimal: Whether no reduct weighs less than the first.
        is_order_proven: Whether no other reduct sorts before the last.
        is_complete: Whether the table has no other reduct.
        lower_bound: A cost that no reduct is below.
    """

    reducts: np.ndarray
    is_first_optimal: bool
    is_order_proven: bool
    is_complete: bool
    lower_bound: float


def find_core(pair_coverage: ExactPairCoverage, reduct: Sequence[int]) -> list[int]:
    """Return the core: the attributes that are each the only one of the table to discern some pair.

    Every reduct contains the core, so only the attributes of `reduct` are tested.
    """
    all_attributes = pair_coverage.counter.attributes
    return [attribute for attribute in sorted(reduct) if not pair_coverage.is_redundant(attribute, all_attributes)]


class ReductRanker:
    """Alternates between an exact search and a local search for reducts, doubling their steps in each round.

    Both search the known signatures. The pairs that their solutions miss yield more signatures, and the search repeats.
    Once all solutions of an exact search cover the table they are correct, because any other cover contains a hitting
    set that was ranked after them.

    Args:
        signature_finder: Scans the table for the signatures that a set of attributes misses.
        weights: The weights that order the reducts.
        fixed_attributes: The attributes that every reduct must contain.
        limit: The number of reducts to list.
        budget: When to stop.
    """

    def __init__(
        self,
        signature_finder: MinimalSignatureFinder,
        weights: AttributeWeights,
        fixed_attributes: Collection[int],
        limit: int,
        budget: SearchBudget,
    ) -> None:
        self._signature_finder = signature_finder
        self._weights = weights
        self._fixed_attributes = sorted(fixed_attributes)
        self._limit = limit
        self._budget = budget
        self._best_reducts = np.empty(0, np.int64)  # up to `limit` + 1: one more proves the list incomplete
        self._local_search: tuple[HittingSetProblem, LocalSearch] | None = None

    @cached_property
    def _verifier(self) -> CandidateVerifier:
        return CandidateVerifier(self._signature_finder, self._fixed_attributes, self._budget)

    def rank_reducts(self, initial_reduct: Sequence[int]) -> ReductRanking:
        """Find the first reducts in sort order, or the best ones within the budget, from any `initial_reduct`."""
        self._best_reducts = create_subset(initial_reduct, self._weights)[None]
        is_order_proven = len(initial_reduct) == len(self._fixed_attributes)  # the only reduct
        is_first_optimal = is_order_proven
        signatures = self._best_reducts[:0, 1:]
        step_count = INITIAL_STEP_COUNT
        while not is_order_proven and not self._budget.is_exhausted():
            is_first_optimal = is_first_optimal or self._run_exact_search(self._get_optimum_goal, step_count)
            if is_first_optimal:
                list_step_count = step_count + STEPS_PER_LISTED_REDUCT * self._limit
                is_order_proven = self._run_exact_search(self._get_list_goal, list_step_count)
            else:
                self._run_local_search(self._get_optimum_goal, step_count)
            if not is_order_proven:
                self._run_local_search(self._get_list_goal, step_count // LIST_STEP_DIVISOR)
            signatures = self._verifier.signatures
            step_count *= 2
        return ReductRanking(
            reducts=self._best_reducts[: self._limit],
            is_first_optimal=is_first_optimal,
            is_order_proven=is_order_proven,
            is_complete=is_order_proven and len(self._best_reducts) <= self._limit,
            lower_bound=self._weights.convert_to_cost(self._compute_min_weight(signatures, is_first_optimal)),
        )

    def _compute_min_weight(self, signatures: np.ndarray, is_first_optimal: bool) -> int:
        """Return a weight that no reduct is below, given some `signatures` that the fixed attributes miss."""
        if is_first_optimal:
            return int(self._best_reducts[0, 0])
        if not len(signatures):
            return self._weights.compute_total_weight(self._fixed_attributes)
        return compute_weight_lower_bound(create_problem(signatures, self._weights, self._fixed_attributes))

    def _get_optimum_goal(self) -> SearchGoal:
        """Return the goal of one reduct that weighs less than the best known one."""
        return 1, create_weight_bound(self._best_reducts[0, 0] - 1, self._weights)

    def _get_list_goal(self) -> SearchGoal:
        """Return the goal of the first `limit` reducts, and one more unless one is known."""
        if len(self._best_reducts) > self._limit:
            return self._limit, self._best_reducts[self._limit - 1]
        return self._limit + 1, create_weight_bound(INFINITE_WEIGHT, self._weights)

    def _run_exact_search(self, get_goal: Callable[[], SearchGoal], step_count: int) -> bool:
        """Search until all solutions cover the table, for `step_count` steps each time. Return whether it finished."""
        batch_size = 1
        while not self._budget.is_exhausted():
            limit, upper_bound = get_goal()
            problem = create_problem(self._verifier.signatures, self._weights, self._fixed_attributes)
            candidates, is_exhaustive = find_min_weight_hitting_sets(
                problem, max(limit, batch_size), upper_bound, step_count, self._budget
            )
            is_cover = self._record_covers(candidates)
            if is_cover[:limit].all() or not is_exhaustive:
                return is_exhaustive
            batch_size = min(BATCH_GROWTH_FACTOR * batch_size, MAX_BATCH_SIZE)
        return False

    def _run_local_search(self, get_goal: Callable[[], SearchGoal], step_count: int) -> None:
        """Continue the local search for `step_count` steps. After a scan, it starts again from the best reduct."""
        stop_step = self._budget.step_count + step_count
        while not self._budget.is_exhausted(stop_step):
            signatures = self._verifier.signatures
            if self._local_search is None or self._local_search[0].signatures is not signatures:
                problem = create_problem(signatures, self._weights, self._fixed_attributes)
                self._local_search = (problem, create_local_search(problem, self._best_reducts[0]))
                self._budget.step_count += len(signatures) * len(self._weights)
            limit, upper_bound = get_goal()
            max_weight = upper_bound[0] - upper_bound[1:].any()  # A tie with a known reduct is no improvement.
            problem, search = self._local_search
            subsets, is_finished = find_nearby_hitting_sets(problem, search, limit, max_weight, stop_step, self._budget)
            self._record_covers(subsets)
            if is_finished:
                return

    def _record_covers(self, candidates: np.ndarray) -> np.ndarray:
        """Merge the `candidates` that cover the table into the best known reducts, and return their mask."""
        is_cover = self._verifier.verify_candidates(candidates[:, 1:])
        covers = candidates.compress(is_cover, axis=0)
        self._best_reducts = merge_subsets([self._best_reducts, covers], self._limit + 1)
        self._budget.step_count += STEPS_PER_SORTED_SUBSET * len(self._best_reducts)
        return is_cover
