"""A resumable kernel that finds minimal hitting sets within a weight bound by local search with constraint weighting.

Each move adds the best attribute of a random unhit signature, and removes the least useful attributes until the set is
within the bound again. The signatures that stay unhit then get a higher penalty, which leads out of local optima.
"""

from typing import NamedTuple

import numpy as np

from sparkred.engine.jit import compile_inline, compile_kernel, compile_subroutine
from sparkred.pairs.kernels.simd import count_trailing_zeros
from sparkred.pairs.kernels.types import BIT_INDEX_MASK, WORD_BITS, WORD_SHIFT
from sparkred.pairs.minimal_signatures import unpack_bitsets
from sparkred.reduction.enumeration.kernels import (
    HALF_WORD_BITS,
    NO_ATTRIBUTE,
    REMAINING_STEPS_INDEX,
    HittingSetProblem,
    SearchState,
    append_solution,
    compute_marginal_weight,
    should_pause,
)

# The elements of `LocalSearch.counters`.
WEIGHT_COUNTER, UNHIT_COUNTER, MOVE_COUNTER = range(3)
HASH_MULTIPLIER = 0x2545F4914F6CDD1D  # Hashing the move number gives a pseudorandom number that every run repeats.
TABU_MOVE_COUNT = 2  # An attribute that changed within this many moves changes again only if no other can.
STEPS_PER_HIT = 3


class LocalSearch(NamedTuple):
    """The current set of the search, and the counts that score its moves."""

    hit_signatures: np.ndarray  # uint32: the signatures that each attribute hits, one attribute after the other
    hit_offsets: np.ndarray  # [attribute + 1]: where each attribute's signatures start in `hit_signatures`
    selected_attributes: np.ndarray  # [word]
    scores: np.ndarray  # [attribute]: the total penalty of the signatures that it alone hits, or would hit if added
    last_moves: np.ndarray  # [attribute]: the move that last added or removed it
    hit_counts: np.ndarray  # int32 [signature, 2]: the number of its selected attributes, and their XOR
    penalties: np.ndarray  # [signature]
    unhit_signatures: np.ndarray  # [signature]: a list whose length is in `counters`
    unhit_indices: np.ndarray  # [signature]: the index of each unhit signature in `unhit_signatures`
    counters: np.ndarray  # indexed by the `*_COUNTER` constants


def create_local_search(problem: HittingSetProblem, initial_subset: np.ndarray) -> LocalSearch:
    """Start a search of `problem` from its solution `initial_subset`."""
    signature_count = len(problem.signatures)
    attribute_count = len(problem.weights)
    byte_columns = problem.signatures.view(np.uint8).T.copy()
    hit_signatures = [
        np.flatnonzero(byte_columns[attribute // 8] & (1 << attribute % 8) != 0).astype(np.uint32)
        for attribute in range(attribute_count)
    ]
    hit_counts = np.zeros((signature_count, 2), np.int32)
    for attribute in np.flatnonzero(unpack_bitsets(initial_subset[1:], attribute_count)):
        hit_counts[hit_signatures[attribute], 0] += 1
        hit_counts[hit_signatures[attribute], 1] ^= attribute
    return LocalSearch(
        hit_signatures=np.concatenate(hit_signatures),
        hit_offsets=np.cumsum([0, *map(len, hit_signatures)]),
        selected_attributes=initial_subset[1:].copy(),
        scores=np.bincount(hit_counts[hit_counts[:, 0] == 1, 1], minlength=attribute_count),
        last_moves=np.full(attribute_count, -TABU_MOVE_COUNT),
        hit_counts=hit_counts,
        penalties=np.ones(signature_count, np.int64),
        unhit_signatures=np.zeros(signature_count, np.int64),
        unhit_indices=np.zeros(signature_count, np.int64),
        counters=np.array([initial_subset[0], 0, 0]),
    )


@compile_inline
def _add_to_scores(problem: HittingSetProblem, search: LocalSearch, signature: int, amount: int) -> int:
    """Add `amount` to the score of each attribute of `signature`, and return the steps that this took."""
    step_count = 0
    for word in range(problem.signatures.shape[1]):
        attribute_bits = problem.signatures[signature, word]
        while attribute_bits:
            search.scores[WORD_BITS * word + count_trailing_zeros(attribute_bits)] += amount
            attribute_bits &= attribute_bits - 1
            step_count += STEPS_PER_HIT
    return step_count


@compile_subroutine
def _toggle_attribute(problem: HittingSetProblem, search: LocalSearch, state: SearchState, attribute: int) -> None:
    """Add `attribute` to the set, or remove it if it is selected, and update the counts and scores."""
    search.selected_attributes[attribute >> WORD_SHIFT] ^= 1 << (attribute & BIT_INDEX_MASK)
    is_added = search.selected_attributes[attribute >> WORD_SHIFT] >> (attribute & BIT_INDEX_MASK) & 1
    sign = 2 * is_added - 1
    search.counters[WEIGHT_COUNTER] += sign * compute_marginal_weight(problem, search.selected_attributes, attribute)
    search.last_moves[attribute] = search.counters[MOVE_COUNTER]
    toggled_score = search.scores[attribute]  # The gain of adding an attribute equals the loss of removing it again.
    signatures = search.hit_signatures[search.hit_offsets[attribute] : search.hit_offsets[attribute + 1]]
    step_count = STEPS_PER_HIT * len(signatures) + len(problem.weights)
    for signature in signatures:
        search.hit_counts[signature, 0] += sign
        search.hit_counts[signature, 1] ^= attribute
        other_count = search.hit_counts[signature, 0] - is_added
        if other_count > 1:
            continue
        if other_count:  # The one other selected attribute loses or regains this signature as a critical one.
            other_attribute = search.hit_counts[signature, 1] ^ attribute * is_added
            search.scores[other_attribute] -= sign * search.penalties[signature]
            continue
        step_count += _add_to_scores(problem, search, signature, -sign * search.penalties[signature])
        # Overwrite a newly hit signature with the last one of the list, or append a newly unhit one.
        search.counters[UNHIT_COUNTER] -= sign
        list_index = search.unhit_indices[signature] if is_added else search.counters[UNHIT_COUNTER] - 1
        listed_signature = search.unhit_signatures[search.counters[UNHIT_COUNTER]] if is_added else signature
        search.unhit_signatures[list_index] = listed_signature
        search.unhit_indices[listed_signature] = list_index
    search.scores[attribute] = toggled_score
    state.scalars[REMAINING_STEPS_INDEX] -= step_count


@compile_subroutine
def _find_best_attribute(problem: HittingSetProblem, search: LocalSearch, attributes: np.ndarray, sign: int) -> int:
    """Return the one of `attributes` outside the base with the highest `sign * score / weight`, or `NO_ATTRIBUTE`.

    Attributes that a recent move changed come last, unless their score is 0. Ties go to the least recently changed.
    """
    best_attribute = NO_ATTRIBUTE
    best_key = (False, -np.inf, 0)
    for word in range(len(attributes)):
        attribute_bits = attributes[word] & ~problem.base_subset[1 + word]
        while attribute_bits:
            attribute = WORD_BITS * word + count_trailing_zeros(attribute_bits)
            attribute_bits &= attribute_bits - 1
            age = search.counters[MOVE_COUNTER] - search.last_moves[attribute]
            score = search.scores[attribute]
            weight = compute_marginal_weight(problem, search.selected_attributes, attribute)
            key = (age >= TABU_MOVE_COUNT or score == 0, sign * score / weight, age)
            if key > best_key:
                best_attribute = attribute
                best_key = key
    return best_attribute


@compile_kernel
def resume_local_search(problem: HittingSetProblem, search: LocalSearch, state: SearchState) -> bool:
    """Make moves until the search must pause, and return whether it ran out of attributes to remove.

    The output can contain a set several times.
    """
    counters = search.counters
    while not should_pause(state):
        is_within_bound = counters[WEIGHT_COUNTER] <= state.upper_bound[0]
        if is_within_bound and counters[UNHIT_COUNTER]:
            for signature in search.unhit_signatures[: counters[UNHIT_COUNTER]]:
                search.penalties[signature] += 1
                state.scalars[REMAINING_STEPS_INDEX] -= _add_to_scores(problem, search, signature, np.int64(1))
            counters[MOVE_COUNTER] += 1
            list_index = (counters[MOVE_COUNTER] * HASH_MULTIPLIER >> HALF_WORD_BITS) % counters[UNHIT_COUNTER]
            attributes = problem.signatures[search.unhit_signatures[list_index]]
            attribute = _find_best_attribute(problem, search, attributes, np.int64(1))
        else:
            attribute = _find_best_attribute(problem, search, search.selected_attributes, np.int64(-1))
            if attribute == NO_ATTRIBUTE:
                return True
            if is_within_bound and search.scores[attribute]:  # All signatures are hit, and no attribute is redundant.
                append_solution(state, counters[WEIGHT_COUNTER], search.selected_attributes)
        _toggle_attribute(problem, search, state, attribute)
    return False
