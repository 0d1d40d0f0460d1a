"""A resumable branch-and-bound kernel that enumerates minimal hitting sets up to a weight bound.

Each node of the search tree chooses a signature that no selected attribute hits, and has one branch for each attribute
of that signature. A branch excludes the attributes of the earlier branches. A signature is critical for a selected
attribute if no other selected attribute hits it. An attribute that hits all critical signatures of another would make
that one redundant, and is not a candidate. Each minimal set is therefore reached exactly once, as in the MMCS algorithm
of Murakami and Uno (2014). Each node lists the signatures that still matter, so deep nodes are cheap.

Attribute sets are bitsets of int64 words. `bits &= bits - 1` clears the lowest set bit.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from sparkred.engine.jit import compile_inline, compile_kernel
from sparkred.pairs.kernels.simd import count_set_bits, count_trailing_zeros
from sparkred.pairs.kernels.types import BIT_INDEX_MASK, WORD_BITS, WORD_SHIFT

# The elements of `SearchState.scalars`.
DEPTH_INDEX = 0  # the depth of the current node
REMAINING_STEPS_INDEX = 1  # the steps until the kernel pauses; a step is about the time to read one word
OUTPUT_COUNT_INDEX = 2  # the filled rows of `SearchState.output`
SCALAR_COUNT = 3

NOT_STARTED_DEPTH = -1
NO_ATTRIBUTE = -1
INFINITE_WEIGHT = 1 << 62
STEPS_PER_NODE = 64
HALF_WORD_BITS = WORD_BITS // 2


class HittingSetProblem(NamedTuple):
    """The constant input of a search."""

    signatures: np.ndarray  # [signature, word]: the attributes of each signature, smallest signature first
    weights: np.ndarray  # [attribute]: what it adds to a set that has no other member of its group
    base_subset: np.ndarray  # the weighted subset that every solution includes. It must not hit any signature.
    candidates: np.ndarray  # [word]: the attributes that hit any signature
    min_weight: int  # the least that a candidate can add
    has_groups: bool  # whether any group has several attributes
    shared_weights: np.ndarray  # [attribute]: the part of its weight that a set pays only once for its group
    group_members: np.ndarray  # [attribute, word]: the attributes of its group, if there are several
    expanded_signatures: np.ndarray  # `signatures`, with all members of the group of each of their attributes


class SearchState(NamedTuple):
    """The variables that a search kernel and its caller exchange. The module `subsets` defines weighted subsets."""

    scalars: np.ndarray  # [SCALAR_COUNT], indexed by the `*_INDEX` constants
    upper_bound: np.ndarray  # [1 + word]: no solution may sort after this weighted subset
    output: np.ndarray  # [solution, 1 + word]: weighted subsets. The kernel pauses when it is full.


class BranchAndBoundStack(NamedTuple):
    """The nodes on the path from the root to the current node, and scratch arrays.

    A node at depth `d` has `d + 1` consecutive lists of signatures. List 0 has those that no selected attribute hits,
    and list `i` the critical ones of the `i`th selected attribute. That list is empty if one of them has no candidate,
    because the attribute then cannot become redundant.
    """

    signature_lists: np.ndarray  # uint32 signature indices
    list_offsets: np.ndarray  # [depth, list + 1]: where each list starts in `signature_lists`
    candidate_attributes: np.ndarray  # [depth, word]: the attributes that may still be selected
    selected_attributes: np.ndarray  # [depth, word]
    pending_branches: np.ndarray  # [depth, word]: the attributes whose branches have not been taken yet
    branch_scores: np.ndarray  # [depth, attribute]: branches with higher scores are taken first
    weight: np.ndarray  # [depth]: the total weight of the selected attributes
    lower_bound: np.ndarray  # [depth]: no solution below the node weighs less
    reduced_costs: np.ndarray  # [attribute], scratch: the weight minus the dual variables of the attribute's signatures
    tight_attributes: np.ndarray  # [word], scratch: the attributes whose reduced cost is 0


@compile_inline
def append_solution(state: SearchState, weight: int, attributes: np.ndarray) -> None:
    """Append the bitset `attributes` and its `weight` to `state.output`."""
    output_index = state.scalars[OUTPUT_COUNT_INDEX]
    state.output[output_index, 0] = weight
    for word in range(len(attributes)):
        state.output[output_index, 1 + word] = attributes[word]
    state.scalars[OUTPUT_COUNT_INDEX] += 1


@compile_inline
def compute_marginal_weight(problem: HittingSetProblem, selected_attributes: np.ndarray, attribute: int) -> int:
    """Return the difference between the weights of the bitset `selected_attributes` with and without `attribute`."""
    if problem.has_groups:
        for word in range(len(selected_attributes)):
            own_bit = (word == attribute >> WORD_SHIFT) << (attribute & BIT_INDEX_MASK)
            if problem.group_members[attribute, word] & selected_attributes[word] & ~own_bit:
                return int(problem.weights[attribute] - problem.shared_weights[attribute])
    return int(problem.weights[attribute])


@compile_inline
def should_pause(state: SearchState) -> bool:
    """Return whether the steps are used up or the output is full."""
    return bool(state.scalars[REMAINING_STEPS_INDEX] <= 0 or state.scalars[OUTPUT_COUNT_INDEX] == len(state.output))


@partial(compile_kernel, inline="always")  # A kernel can return a view only if numba itself inlines it.
def _get_list(stack: BranchAndBoundStack, depth: int, list_index: int) -> np.ndarray:
    return stack.signature_lists[stack.list_offsets[depth, list_index] : stack.list_offsets[depth, list_index + 1]]


@compile_inline
def _filter_list(
    problem: HittingSetProblem, source: np.ndarray, attribute: int, is_hit: bool, output: np.ndarray
) -> int:
    """Copy the signatures of `source` that `attribute` hits if `is_hit`, or else the others. Return their number."""
    word = np.uint64(attribute >> WORD_SHIFT)
    attribute_bit = 1 << (attribute & BIT_INDEX_MASK)
    copied_count = np.uint64(0)
    for index in range(len(source)):
        signature = source[index]
        output[copied_count] = signature  # overwritten unless it is counted, which avoids a branch
        copied_count += np.uint64(((problem.signatures[signature, word] & attribute_bit) != 0) == is_hit)
    return int(np.int64(copied_count))


@compile_inline
def _intersect_signatures(problem: HittingSetProblem, signature_list: np.ndarray, word: int, bits: int) -> int:
    """Return those of the attribute `bits` of `word` that hit every signature of `signature_list`."""
    for index in range(len(signature_list)):
        bits &= problem.signatures[signature_list[index], word]
        if not bits:
            break
    return bits


@compile_inline
def _find_smallest_signature(
    problem: HittingSetProblem, signature_list: np.ndarray, candidates: np.ndarray
) -> tuple[int, int]:
    """Return the signature of `signature_list` with the fewest `candidates`, and their number."""
    smallest_key = INFINITE_WEIGHT  # the count in the high half and the signature in the low half, to avoid a branch
    for index in range(len(signature_list)):
        signature = signature_list[index]
        candidate_count = count_set_bits(problem.signatures[signature, 0] & candidates[0])
        for word in range(1, len(candidates)):
            candidate_count += count_set_bits(problem.signatures[signature, word] & candidates[word])
        smallest_key = min(smallest_key, candidate_count << HALF_WORD_BITS | signature)
        if not candidate_count:
            break
    return smallest_key & (1 << HALF_WORD_BITS) - 1, smallest_key >> HALF_WORD_BITS


@compile_inline
def _maximize_dual_variable(
    problem: HittingSetProblem, stack: BranchAndBoundStack, candidates: np.ndarray, signature: int
) -> int:
    """Return the smallest reduced cost among the `candidates` in `signature`, and subtract it from all of them.

    It is also subtracted from the other members of their groups, because a solution pays for a group only once.
    """
    dual_value = INFINITE_WEIGHT
    for word in range(len(candidates)):
        attribute_bits = problem.signatures[signature, word] & candidates[word]
        while attribute_bits:
            attribute = WORD_BITS * word + count_trailing_zeros(attribute_bits)
            attribute_bits &= attribute_bits - 1
            dual_value = min(dual_value, stack.reduced_costs[attribute])
    for word in range(len(candidates)):
        attribute_bits = problem.expanded_signatures[signature, word] & candidates[word]
        while attribute_bits:
            attribute = WORD_BITS * word + count_trailing_zeros(attribute_bits)
            attribute_bits &= attribute_bits - 1
            stack.reduced_costs[attribute] -= dual_value
            is_tight = stack.reduced_costs[attribute] == 0
            stack.tight_attributes[word] |= is_tight << (attribute & BIT_INDEX_MASK)
    return dual_value


@compile_inline
def _apply_weight_bound(problem: HittingSetProblem, stack: BranchAndBoundStack, depth: int, weight_bound: int) -> bool:
    """Set the lower bound of the node at `depth`, and remove the candidates that would exceed `weight_bound`.

    The bound comes from dual ascent: the dual variables are a feasible solution of the dual linear program, so any
    solution adds at least their sum. Return False if the node has no solution within `weight_bound`.
    """
    candidates = stack.candidate_attributes[depth]
    unhit_list = _get_list(stack, depth, 0)
    lower_bound = stack.weight[depth]
    if weight_bound - lower_bound < 2 * problem.min_weight:  # Only one more attribute fits, so it must hit them all.
        remaining_bits = 0
        for word in range(len(candidates)):
            candidates[word] = _intersect_signatures(problem, unhit_list, word, candidates[word])
            remaining_bits |= candidates[word]
        stack.lower_bound[depth] = lower_bound + problem.min_weight
        return remaining_bits != 0

    for attribute in range(len(problem.weights)):
        stack.reduced_costs[attribute] = compute_marginal_weight(problem, stack.selected_attributes[depth], attribute)
    for word in range(len(candidates)):
        stack.tight_attributes[word] = 0
    for signature in unhit_list:
        word = 0
        while word < len(candidates) and not problem.signatures[signature, word] & stack.tight_attributes[word]:
            word += 1
        if word == len(candidates):  # With a tight attribute, the dual variable would be 0.
            lower_bound += _maximize_dual_variable(problem, stack, candidates, signature)
            if lower_bound > weight_bound:
                return False
    for attribute in range(len(problem.weights)):
        exceeds_bound = lower_bound + stack.reduced_costs[attribute] > weight_bound
        candidates[attribute >> WORD_SHIFT] &= ~(exceeds_bound << (attribute & BIT_INDEX_MASK))
    stack.lower_bound[depth] = lower_bound
    return True


@compile_inline
def _update_critical_lists(problem: HittingSetProblem, stack: BranchAndBoundStack, depth: int, attribute: int) -> None:
    """Fill in the critical lists of the node at `depth`, which added `attribute`, and prune its candidates."""
    candidates = stack.candidate_attributes[depth]
    for list_index in range(1, depth + 1):
        is_new_list = list_index == depth
        source = _get_list(stack, depth - 1, 0 if is_new_list else list_index)
        offset = stack.list_offsets[depth, list_index]
        if len(source):
            output = stack.signature_lists[offset:]
            critical_list = output[: _filter_list(problem, source, attribute, is_new_list, output)]
            if _find_smallest_signature(problem, critical_list, candidates)[1]:
                offset += len(critical_list)
                for word in range(len(candidates)):
                    candidates[word] &= ~_intersect_signatures(problem, critical_list, word, candidates[word])
        stack.list_offsets[depth, list_index + 1] = offset


@compile_inline
def _select_branches(problem: HittingSetProblem, stack: BranchAndBoundStack, depth: int) -> None:
    """Branch on the unhit signature with the fewest candidates. Score each branch by its hits per unit weight."""
    candidates = stack.candidate_attributes[depth]
    unhit_list = _get_list(stack, depth, 0)
    branching_signature, _ = _find_smallest_signature(problem, unhit_list, candidates)
    for word in range(len(candidates)):
        attribute_bits = problem.signatures[branching_signature, word] & candidates[word]
        stack.pending_branches[depth, word] = attribute_bits
        while attribute_bits:
            bit_index = count_trailing_zeros(attribute_bits)
            attribute_bits &= attribute_bits - 1
            hit_count = 0
            for index in range(len(unhit_list)):
                hit_count += problem.signatures[unhit_list[index], word] >> bit_index & 1
            attribute = WORD_BITS * word + bit_index
            weight = compute_marginal_weight(problem, stack.selected_attributes[depth], attribute)
            stack.branch_scores[depth, attribute] = hit_count / weight


@compile_inline
def _is_within_bound(stack: BranchAndBoundStack, state: SearchState, depth: int) -> bool:
    """Return whether the node at `depth` may lead to a solution that does not sort after `state.upper_bound`.

    Of two sets of equal weight, the one that contains the first attribute in which they differ sorts first.
    """
    if stack.lower_bound[depth] != state.upper_bound[0]:
        return bool(stack.lower_bound[depth] < state.upper_bound[0])
    for word in range(stack.selected_attributes.shape[1]):
        reachable_bits = stack.selected_attributes[depth, word] | stack.candidate_attributes[depth, word]
        differing_bits = reachable_bits ^ state.upper_bound[1 + word]
        if differing_bits:
            first_differing_bit = differing_bits & -differing_bits
            return bool(first_differing_bit & reachable_bits)
    return True


@compile_inline
def _find_best_branch(stack: BranchAndBoundStack, depth: int) -> int:
    """Return the attribute of the pending branch at `depth` with the highest score, or `NO_ATTRIBUTE`."""
    best_attribute = NO_ATTRIBUTE
    best_score = -1.0
    for word in range(stack.pending_branches.shape[1]):
        attribute_bits = stack.pending_branches[depth, word]
        while attribute_bits:
            attribute = WORD_BITS * word + count_trailing_zeros(attribute_bits)
            attribute_bits &= attribute_bits - 1
            if stack.branch_scores[depth, attribute] > best_score:
                best_attribute = attribute
                best_score = stack.branch_scores[depth, attribute]
    return best_attribute


@compile_inline
def _push_child_node(problem: HittingSetProblem, stack: BranchAndBoundStack, depth: int, attribute: int) -> int:
    """Take the branch of `attribute` at `depth`, and start the child node. Return its number of unhit signatures."""
    child_depth = depth + 1
    attribute_word = attribute >> WORD_SHIFT
    attribute_bit = 1 << (attribute & BIT_INDEX_MASK)
    stack.pending_branches[depth, attribute_word] &= ~attribute_bit
    stack.candidate_attributes[depth, attribute_word] &= ~attribute_bit  # later branches exclude it

    offset = stack.list_offsets[depth, depth + 1]
    unhit_count = _filter_list(
        problem, _get_list(stack, depth, 0), attribute, np.bool_(False), stack.signature_lists[offset:]
    )
    stack.list_offsets[child_depth, 0] = offset
    stack.list_offsets[child_depth, 1] = offset + unhit_count
    for word in range(stack.candidate_attributes.shape[1]):
        stack.candidate_attributes[child_depth, word] = stack.candidate_attributes[depth, word] if unhit_count else 0
        stack.selected_attributes[child_depth, word] = stack.selected_attributes[depth, word]
    stack.selected_attributes[child_depth, attribute_word] |= attribute_bit
    added_weight = compute_marginal_weight(problem, stack.selected_attributes[depth], attribute)
    stack.weight[child_depth] = stack.weight[depth] + added_weight
    stack.lower_bound[child_depth] = stack.weight[child_depth]
    return unhit_count


@compile_kernel
def resume_branch_and_bound(problem: HittingSetProblem, stack: BranchAndBoundStack, state: SearchState) -> bool:
    """Continue the depth-first search of `problem` until it must pause, and return whether it is finished.

    Before the first call, fill in the root of `stack` and set the depth in `state` to `NOT_STARTED_DEPTH`.
    """
    word_count = problem.signatures.shape[1]
    weight_bound = state.upper_bound[0]
    depth = state.scalars[DEPTH_INDEX]
    while not should_pause(state):
        attribute = NO_ATTRIBUTE
        if depth != NOT_STARTED_DEPTH:
            attribute = _find_best_branch(stack, depth)
            if attribute == NO_ATTRIBUTE or not _is_within_bound(stack, state, depth):
                if depth == 0:
                    return True
                depth -= 1
                continue
            state.scalars[REMAINING_STEPS_INDEX] -= STEPS_PER_NODE + word_count * len(_get_list(stack, depth, 0))
            unhit_count = _push_child_node(problem, stack, depth, attribute)
            if not _is_within_bound(stack, state, depth + 1):
                continue
            if not unhit_count:
                append_solution(state, stack.weight[depth + 1], stack.selected_attributes[depth + 1])
                continue
        if weight_bound == INFINITE_WEIGHT or _apply_weight_bound(problem, stack, depth + 1, weight_bound):
            depth += 1
            _update_critical_lists(problem, stack, depth, attribute)
            _select_branches(problem, stack, depth)
            listed_count = stack.list_offsets[depth, depth + 1] - stack.list_offsets[depth, 0]
            state.scalars[REMAINING_STEPS_INDEX] -= STEPS_PER_NODE * depth + 2 * word_count * listed_count
        elif depth == NOT_STARTED_DEPTH:
            return True
    state.scalars[DEPTH_INDEX] = depth
    return False
