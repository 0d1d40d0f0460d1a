"""Update a selection after the rows change, replacing an attribute only with a significantly better one."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from sparkred.selection.budget import Budget
from sparkred.selection.neighbor_model import FeatureWeights
from sparkred.selection.scorer import MIN_RELATIVE_GAIN, AttributeScorer, compute_critical_z_score
from sparkred.selection.search import ForwardSelection, exclude_attribute, rank_attributes

# Added to the critical z-score, because the test is repeated at every update and must rarely fail in any of them.
SWAP_Z_SCORE_MARGIN = 0.5


@dataclass(frozen=True)
class SwapCandidate:
    """The comparison of a newly selected attribute with the previously selected one that it would replace."""

    added: int | None  # None if `removed` only frees a part of the budget
    removed: int | None  # None if no previous attribute is left to replace
    gain_difference: float  # given the other attributes of the new selection
    z_score: float
    is_significant: bool


def _is_significant(scorer: AttributeScorer, gain_difference: float, z_score: float, baseline: float) -> bool:
    """Return whether `gain_difference` with `z_score` justifies changing a list that explains `baseline`."""
    min_z_score = compute_critical_z_score(scorer.comparison_count) + SWAP_Z_SCORE_MARGIN
    return z_score > min_z_score and gain_difference > MIN_RELATIVE_GAIN * baseline


def _evaluate_swap(
    scorer: AttributeScorer, feature_weights: FeatureWeights, new_attribute: int, displaced_attributes: Sequence[int]
) -> SwapCandidate:
    """Compare `new_attribute` with the best of `displaced_attributes` in a paired test.

    Both are scored given the other attributes in `feature_weights`.
    """
    other_weights = exclude_attribute(feature_weights, new_attribute)
    scores = scorer.score_candidates(other_weights, [new_attribute, *displaced_attributes])
    old_attribute = max(sorted(displaced_attributes), key=lambda attribute: scores.gains[attribute], default=None)
    if old_attribute is not None and scores.gains[old_attribute] > 0:
        new_gains, old_gains = scorer.compute_gains_by_fold(other_weights, [new_attribute, old_attribute]).T
        differences = new_gains - old_gains
        gain_difference = float(differences.sum())
        z_score = float(scorer.neighbor_model.compute_z_scores(differences))
    else:  # a negative gain of the old attribute is no evidence for the new one
        gain_difference = float(scores.gains[new_attribute])
        z_score = float(scores.z_scores[new_attribute])
    is_significant = _is_significant(scorer, gain_difference, z_score, scores.explained_fraction)
    return SwapCandidate(new_attribute, old_attribute, gain_difference, z_score, is_significant)


def apply_significant_swaps(
    scorer: AttributeScorer,
    new_selection: ForwardSelection,
    previous_attributes: Sequence[int],
    kept_attributes: Sequence[int],
    top: int | None,
) -> tuple[list[int], list[SwapCandidate]]:
    """Revert each change from `previous_attributes` to `new_selection` that is not a significant improvement.

    Starting from the new selection allows attributes that predict only jointly to enter together. `kept_attributes`
    are never reverted. If `top` is None, a previous attribute that nothing replaces stays selected.

    Returns:
        At most `top` attributes, and a swap for each of them that is not in `previous_attributes`.
    """
    feature_weights = dict(new_selection.feature_weights)
    displaced_attributes = [attribute for attribute in previous_attributes if attribute not in feature_weights]
    for attribute in reversed(new_selection.feature_weights):
        if attribute in previous_attributes or attribute in kept_attributes:
            continue
        swap = _evaluate_swap(scorer, feature_weights, attribute, displaced_attributes)
        if swap.is_significant:
            continue
        if swap.removed is not None:
            feature_weights = exclude_attribute(feature_weights, attribute)
            scores = scorer.score_candidates(feature_weights, [swap.removed])
            feature_weights[swap.removed] = scores.get_effective_weight(swap.removed)
            displaced_attributes.remove(swap.removed)
        elif top is None:
            del feature_weights[attribute]

    swaps = []
    for attribute in feature_weights:
        if attribute in previous_attributes:
            continue
        swap = _evaluate_swap(scorer, feature_weights, attribute, displaced_attributes)
        swaps.append(swap)
        displaced_attributes = [displaced for displaced in displaced_attributes if displaced != swap.removed]
    return [*feature_weights, *displaced_attributes][:top], swaps


def _compute_explained_by_fold(scorer: AttributeScorer, feature_weights: FeatureWeights) -> np.ndarray:
    """Split the explained fraction of `feature_weights` by fold."""
    fold_gains = np.zeros(scorer.sample.fold_count)
    earlier_weights: dict[int, float] = {}
    for attribute, weight in feature_weights.items():
        fold_gains += scorer.compute_gains_by_fold(earlier_weights, [attribute])[:, 0]
        earlier_weights[attribute] = weight
    # The steps omit the tuning of the weights, so shift them to sum to the exact value.
    return fold_gains + (scorer.compute_explained_fraction(feature_weights) - fold_gains.sum()) / len(fold_gains)


def choose_whole_list(
    scorer: AttributeScorer, new_selection: ForwardSelection, previous_attributes: Sequence[int], budget: Budget
) -> tuple[list[int], list[SwapCandidate]]:
    """Keep `previous_attributes`, unless `new_selection` is significantly better as a whole or they exceed `budget`.

    This replaces `apply_significant_swaps` if its mix of the two lists costs too much, and returns the same values.
    """
    new_weights = new_selection.feature_weights
    previous_weights = rank_attributes(scorer, new_selection.interactions, (), previous_attributes).feature_weights
    previous_explained = _compute_explained_by_fold(scorer, previous_weights)
    differences = _compute_explained_by_fold(scorer, new_weights) - previous_explained
    gain_difference = float(differences.sum())
    z_score = float(scorer.neighbor_model.compute_z_scores(differences))
    is_significant = _is_significant(scorer, gain_difference, z_score, previous_explained.sum())
    if not is_significant and budget.covers_attributes(previous_attributes):
        return list(previous_attributes), []
    pairs = zip_longest(
        [attribute for attribute in new_weights if attribute not in previous_weights],
        [attribute for attribute in previous_weights if attribute not in new_weights],
    )
    return list(new_weights), [SwapCandidate(*pair, gain_difference, z_score, is_significant) for pair in pairs]
