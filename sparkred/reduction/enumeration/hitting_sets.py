"""Find the minimal sets of attributes with the lowest weight that intersect (hit) each of a list of signatures."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from sparkred.pairs.minimal_signatures import build_attribute_bitset, unpack_bitsets
from sparkred.reduction.enumeration.kernels import (
    DEPTH_INDEX,
    INFINITE_WEIGHT,
    NOT_STARTED_DEPTH,
    OUTPUT_COUNT_INDEX,
    REMAINING_STEPS_INDEX,
    SCALAR_COUNT,
    BranchAndBoundStack,
    HittingSetProblem,
    SearchState,
    resume_branch_and_bound,
)
from sparkred.reduction.enumeration.local_search import LocalSearch, create_local_search, resume_local_search
from sparkred.reduction.enumeration.subsets import create_subset, create_weight_bound, merge_subsets
from sparkred.reduction.enumeration.weights import AttributeWeights

MAX_STEPS_PER_KERNEL_CALL = 1 << 25  # a few hundredths of a second, so that the deadline and Ctrl-C are noticed
MAX_SOLUTIONS_PER_KERNEL_CALL = 1 << 16
# What the work in Python and NumPy costs, in kernel steps.
STEPS_PER_KERNEL_CALL = 1 << 16
STEPS_PER_SORTED_SUBSET = 128


@dataclass
class SearchBudget:
    """Limits a search by its steps, so that it is repeatable, and by the clock, in case the steps take too long."""

    max_step_count: float
    deadline: float  # a value of `time.monotonic`
    step_count: int = 0

    def is_past_deadline(self) -> bool:
        """Return whether the clock has reached `deadline`."""
        return time.monotonic() >= self.deadline

    def is_exhausted(self, stop_step: float = math.inf) -> bool:
        """Return whether `step_count` has reached `stop_step` or `max_step_count`, or the deadline has passed."""
        return self.step_count >= min(stop_step, self.max_step_count) or self.is_past_deadline()


def create_problem(signatures: np.ndarray, weights: AttributeWeights, base_attributes: list[int]) -> HittingSetProblem:
    """Create the problem of extending `base_attributes` to hit all of the one or more `signatures`."""
    candidates = np.bitwise_or.reduce(signatures)
    shared_groups = np.flatnonzero(np.bincount(weights.group_indices) > 1)
    shared_weights = weights.group_weights * np.isin(weights.group_indices, shared_groups)
    group_members = np.zeros((len(weights), len(candidates)), np.int64)
    expanded_signatures = signatures.copy() if len(shared_groups) else signatures
    for group in shared_groups:
        members = np.flatnonzero(weights.group_indices == group).tolist()
        group_members[members] = build_attribute_bitset(members, len(weights))
        expanded_signatures[(signatures & group_members[group]).any(axis=1)] |= group_members[group]
    attribute_weights = weights.group_weights + 1
    return HittingSetProblem(
        signatures=signatures,
        weights=attribute_weights,
        base_subset=create_subset(base_attributes, weights),
        candidates=candidates,
        min_weight=int((attribute_weights - shared_weights)[unpack_bitsets(candidates, len(weights))].min()),
        has_groups=len(shared_groups) > 0,
        shared_weights=shared_weights,
        group_members=group_members,
        expanded_signatures=expanded_signatures,
    )


def _create_stack(problem: HittingSetProblem) -> BranchAndBoundStack:
    """Allocate a stack, and fill in its root. Pages that are never written use no memory."""
    signature_count, word_count = problem.signatures.shape
    # Each level adds a candidate that hits a new signature. Two more levels are for the root and a tentative child.
    level_count = min(signature_count, int(unpack_bitsets(problem.candidates, len(problem.weights)).sum())) + 2
    stack = BranchAndBoundStack(
        signature_lists=np.empty(level_count * signature_count, np.uint32),
        list_offsets=np.zeros((level_count, level_count + 1), np.int64),
        candidate_attributes=np.zeros((level_count, word_count), np.int64),
        selected_attributes=np.zeros((level_count, word_count), np.int64),
        pending_branches=np.zeros((level_count, word_count), np.int64),
        branch_scores=np.zeros((level_count, len(problem.weights))),
        weight=np.full(level_count, problem.base_subset[0]),
        lower_bound=np.full(level_count, problem.base_subset[0]),
        reduced_costs=np.zeros_like(problem.weights),
        tight_attributes=np.zeros(word_count, np.int64),
    )
    stack.signature_lists[:signature_count] = np.arange(signature_count)
    stack.list_offsets[0, 1] = signature_count
    stack.candidate_attributes[0] = problem.candidates
    stack.selected_attributes[0] = problem.base_subset[1:]
    return stack


def _create_state(upper_bound: np.ndarray, limit: int) -> SearchState:
    output = np.empty((min(limit, MAX_SOLUTIONS_PER_KERNEL_CALL), len(upper_bound)), np.int64)
    scalars = np.zeros(SCALAR_COUNT, np.int64)
    scalars[DEPTH_INDEX] = NOT_STARTED_DEPTH
    return SearchState(scalars, upper_bound.copy(), output)


def _fill_output(
    resume_kernel: Callable[[SearchState], bool], state: SearchState, stop_step: int, budget: SearchBudget
) -> tuple[np.ndarray, bool]:
    """Run a kernel until its output is full or `stop_step` is reached. Return the output, and whether it finished."""
    state.scalars[OUTPUT_COUNT_INDEX] = 0
    is_finished = False
    while not (is_finished or state.scalars[OUTPUT_COUNT_INDEX] == len(state.output) or budget.is_exhausted(stop_step)):
        allowed_steps = min(stop_step - budget.step_count, MAX_STEPS_PER_KERNEL_CALL)
        state.scalars[REMAINING_STEPS_INDEX] = allowed_steps
        is_finished = resume_kernel(state)
        budget.step_count += allowed_steps - int(state.scalars[REMAINING_STEPS_INDEX]) + STEPS_PER_KERNEL_CALL
    return state.output[: state.scalars[OUTPUT_COUNT_INDEX]].copy(), is_finished


def find_min_weight_hitting_sets(
    problem: HittingSetProblem, limit: int, upper_bound: np.ndarray, step_count: int, budget: SearchBudget
) -> tuple[np.ndarray, bool]:
    """Find the first `limit` minimal solutions of `problem` up to `upper_bound`, in `step_count` steps of `budget`.

    Returns:
        The sorted weighted subsets, and whether the search finished. If not, they are the first among those found.
    """
    resume_kernel = partial(resume_branch_and_bound, problem, _create_stack(problem))
    state = _create_state(upper_bound, limit)
    stop_step = budget.step_count + step_count
    found_subsets = [state.output[:0]]
    is_finished = False
    while not is_finished and not budget.is_exhausted(stop_step):
        if (found_count := sum(map(len, found_subsets))) >= limit:
            budget.step_count += STEPS_PER_SORTED_SUBSET * found_count
            found_subsets = [merge_subsets(found_subsets, limit)]
            state.upper_bound[:] = found_subsets[0][-1]
        subsets, is_finished = _fill_output(resume_kernel, state, stop_step, budget)
        found_subsets.append(subsets)
    return merge_subsets(found_subsets, limit), is_finished


def find_nearby_hitting_sets(
    problem: HittingSetProblem, search: LocalSearch, limit: int, max_weight: int, stop_step: int, budget: SearchBudget
) -> tuple[np.ndarray, bool]:
    """Return up to `limit` minimal solutions of at most `max_weight`, and whether the base subset alone exceeds it."""
    state = _create_state(create_weight_bound(max_weight, problem.weights), limit)
    subsets, is_finished = _fill_output(partial(resume_local_search, problem, search), state, stop_step, budget)
    return merge_subsets([subsets], limit), is_finished


def compute_weight_lower_bound(problem: HittingSetProblem) -> int:
    """Return a weight that no solution of `problem` is below."""
    stack = _create_stack(problem)
    state = _create_state(create_weight_bound(INFINITE_WEIGHT - 1, problem.weights), 1)  # Only a finite bound is used.
    state.scalars[REMAINING_STEPS_INDEX] = 1  # expands only the root
    resume_branch_and_bound(problem, stack, state)
    return int(stack.lower_bound[0])


def load_hitting_set_kernels() -> None:
    """Compile the solvers on a trivial problem, so that compilation does not count against a time limit."""
    weights = AttributeWeights(np.zeros(1, np.int64), np.arange(1))
    problem = create_problem(np.ones((1, 1), np.int64), weights, [])
    compute_weight_lower_bound(problem)
    search = create_local_search(problem, create_subset([0], weights))
    find_nearby_hitting_sets(problem, search, 1, 1, 1, SearchBudget(math.inf, math.inf))
