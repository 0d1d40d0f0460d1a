"""Find attributes that predict the label only jointly, as in an exclusive or.

As in Relief, a pool of attributes enters the neighbor model's distance together. Near pairs of rows then tend to agree
on a member's partners, so that agreement on the member correlates with agreement on the label. Eliminating the
attributes with the lowest gradients in rounds makes the near pairs closer on the rest, which amplifies a weak signal.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from sparkred.selection.neighbor_model import FeatureWeights
from sparkred.selection.scorer import (
    CRITICAL_Z_SCORE,
    MAX_INITIAL_WEIGHT_INDEX,
    MIN_RELATIVE_GAIN,
    AttributeScorer,
    apply_sidak_correction,
)

MIN_INTERACTION_SIZE = 2
MAX_INTERACTION_SIZE = 5
RETAINED_POOL_FRACTION = 0.6  # of the pool, in each round of elimination
MAX_RETAINED_POOL_SIZE = 400  # in a larger pool only a strong pair is detectable, and it ranks high in the first round
MAX_SELECTED_WEIGHT_RATIO = 2.5  # limits the selected attributes' total weight, in multiples of the maximum initial one
POOL_WEIGHT_SCALE = 5.0  # a pool member's weight is this / sqrt(pool size), which keeps the neighbor count about equal


@dataclass(frozen=True)
class Interaction:
    """A set of attributes, with the scores of adding all of them to the selected attributes."""

    member_weights: FeatureWeights
    baseline_explained_fraction: float  # by the selected attributes alone
    gain: float
    z_score: float  # of the gain
    adjusted_z_score: float  # corrected for the number of possible sets of attributes

    @property
    def gain_per_member(self) -> float:
        """The gain divided by the number of attributes."""
        return self.gain / len(self.member_weights)


def _build_uniform_weights(scorer: AttributeScorer, pool: Sequence[int]) -> FeatureWeights:
    """Give every attribute in `pool` the same feature weight, which falls as the pool grows."""
    max_weight = scorer.neighbor_model.weight_grid[MAX_INITIAL_WEIGHT_INDEX]
    return dict.fromkeys(pool, min(max_weight, POOL_WEIGHT_SCALE / math.sqrt(len(pool))))


def _limit_total_weight(scorer: AttributeScorer, feature_weights: FeatureWeights) -> FeatureWeights:
    """Scale down `feature_weights` if their sum would leave each row too few neighbors to detect an interaction."""
    max_total_weight = MAX_SELECTED_WEIGHT_RATIO * scorer.neighbor_model.weight_grid[MAX_INITIAL_WEIGHT_INDEX]
    scale = min(1.0, max_total_weight / (sum(feature_weights.values()) or 1))
    return {attribute: scale * weight for attribute, weight in feature_weights.items()}


def _score_interaction(
    scorer: AttributeScorer, feature_weights: FeatureWeights, member_weights: FeatureWeights
) -> Interaction:
    """Score the addition of all attributes in `member_weights` to those in `feature_weights`."""
    neighbor_model = scorer.neighbor_model

    def compute_explained_by_fold(weights: FeatureWeights) -> np.ndarray:
        return neighbor_model.score_attributes(weights).explained_by_fold

    explained_by_fold = compute_explained_by_fold({**feature_weights, **member_weights})
    baseline_by_fold = compute_explained_by_fold(feature_weights)
    z_score = float(neighbor_model.compute_z_scores(explained_by_fold - baseline_by_fold))
    # Also test with reduced weights, unless a member is significant on its own: it may be correlated with a selected
    # attribute, and would then gain merely by compensating for the reduction.
    if not scorer.marginally_significant_mask[list(member_weights)].any():
        reduced_weights = _limit_total_weight(scorer, feature_weights)
        reduced_explained = compute_explained_by_fold({**reduced_weights, **member_weights})
        reduced_baseline = compute_explained_by_fold(reduced_weights)
        z_score = max(z_score, float(neighbor_model.compute_z_scores(reduced_explained - reduced_baseline)))

    additive_explained = scorer.additive_model.compute_explained_fraction(list(feature_weights))
    baseline = float(scorer.combine_explained_fractions(additive_explained, baseline_by_fold.sum()))
    explained = float(scorer.combine_explained_fractions(additive_explained, explained_by_fold.sum()))
    adjusted_z_score = _adjust_z_score(scorer, len(member_weights), z_score)
    return Interaction(member_weights, baseline, explained - baseline, z_score, adjusted_z_score)


def _score_contrast(scorer: AttributeScorer, feature_weights: FeatureWeights, contrast_index: int) -> Interaction:
    """Score the addition of both attributes of a contrast to `feature_weights`. Only the additive model uses them."""
    members = scorer.sample.contrasts[contrast_index].attributes
    scores = scorer.additive_model.score_attributes(list(feature_weights))
    additive_explained = scores.explained_fraction + np.array([0, scores.contrast_gains[contrast_index]])
    neighbor_explained = scorer.neighbor_model.score_attributes(feature_weights).explained_by_fold.sum()
    baseline, explained = scorer.combine_explained_fractions(additive_explained, neighbor_explained).tolist()
    z_score = float(scores.contrast_z_scores[contrast_index])
    adjusted_z_score = _adjust_z_score(scorer, len(members), z_score)
    return Interaction(dict.fromkeys(members, 0.0), baseline, explained - baseline, z_score, adjusted_z_score)


def _adjust_z_score(scorer: AttributeScorer, member_count: int, z_score: float) -> float:
    """Correct `z_score` for the number of possible sets of `member_count` attributes."""
    size_count = MAX_INTERACTION_SIZE - MIN_INTERACTION_SIZE + 1  # each size gets an equal part of the level
    return apply_sidak_correction(size_count * math.comb(scorer.comparison_count, member_count), z_score)


def _select_best_significant(interactions: Sequence[Interaction]) -> Interaction | None:
    """Return the significant one of `interactions` with the highest gain per member, if above `MIN_RELATIVE_GAIN`."""
    eligible_interactions = (
        interaction
        for interaction in interactions
        if interaction.adjusted_z_score > CRITICAL_Z_SCORE
        and interaction.gain_per_member > MIN_RELATIVE_GAIN * interaction.baseline_explained_fraction
    )
    return max(eligible_interactions, key=lambda interaction: interaction.gain_per_member, default=None)


def _run_backward_elimination(
    scorer: AttributeScorer, feature_weights: FeatureWeights, pool_mask: np.ndarray, max_size: int
) -> Interaction | None:
    """Shrink the pool in `pool_mask` by gradient, and return the best significant subset of up to `max_size`."""
    if max_size < MIN_INTERACTION_SIZE:
        return None
    reduced_weights = _limit_total_weight(scorer, feature_weights)
    pool = np.flatnonzero(pool_mask)
    interactions = []
    while len(pool) >= MIN_INTERACTION_SIZE:
        member_weights = _build_uniform_weights(scorer, pool.tolist())
        if len(pool) <= MAX_INTERACTION_SIZE:
            interaction = _score_interaction(scorer, feature_weights, member_weights)
            if interaction.z_score <= 0:
                break
            if len(pool) <= max_size:
                interactions.append(interaction)
        retained_count = min(MAX_RETAINED_POOL_SIZE, round(RETAINED_POOL_FRACTION * len(pool)))
        retained_count = max(MAX_INTERACTION_SIZE, retained_count)
        retained_count = min(len(pool) - 1, retained_count)  # from MAX_INTERACTION_SIZE down, drop one per round
        gradients = scorer.neighbor_model.score_gradients({**reduced_weights, **member_weights}, pool.tolist())
        pool = np.sort(pool[np.argsort(-gradients, kind="stable")[:retained_count]])
    return _select_best_significant(interactions)


def find_new_interaction(
    scorer: AttributeScorer,
    feature_weights: FeatureWeights,
    known_interactions: Sequence[FeatureWeights],
    max_size: int,
) -> Interaction | None:
    """Search for a significant interaction of at most `max_size` attributes, given the selected `feature_weights`.

    Only candidates that are not eligible individually, and belong to none of the `known_interactions`, are considered.
    """
    known_member_mask = scorer.build_mask(member for members in known_interactions for member in members)
    eligible_mask = scorer.score_candidates(feature_weights).eligible_mask
    pool_mask = scorer.build_candidate_mask(feature_weights) & ~known_member_mask & ~eligible_mask
    return _run_backward_elimination(scorer, feature_weights, pool_mask, max_size)


def select_known_interaction(
    scorer: AttributeScorer,
    feature_weights: FeatureWeights,
    known_interactions: Sequence[FeatureWeights],
    is_allowed: Callable[[Collection[int]], bool],
) -> Interaction | None:
    """Score `known_interactions` and the contrasts given `feature_weights`, and return the best significant one.

    Only interactions whose members pass `is_allowed` are considered.
    """
    interactions = [
        _score_interaction(scorer, feature_weights, member_weights)
        for member_weights in known_interactions
        if is_allowed(member_weights)
    ]
    interactions += [
        _score_contrast(scorer, feature_weights, index)
        for index, contrast in enumerate(scorer.sample.contrasts)
        if is_allowed(contrast.attributes)
    ]
    return _select_best_significant(interactions)
