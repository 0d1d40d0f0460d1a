"""Estimate by bootstrap how often a selected attribute would be selected again on other rows of the same population."""

from dataclasses import dataclass

import numpy as np

from sparkred.selection.budget import Budget
from sparkred.selection.neighbor_model import FeatureWeights
from sparkred.selection.scorer import MIN_RELATIVE_GAIN, AttributeScorer
from sparkred.selection.search import exclude_attribute

BOOTSTRAP_RESAMPLE_COUNT = 200
MAX_COMPETITORS = 6  # attributes with a lower gain than these would rarely be the best in a resample


@dataclass(frozen=True)
class StabilityEstimate:
    """How reliably a selected attribute outperforms the unselected attributes that could replace it."""

    stability: float  # the fraction of resamples in which its gain is positive and exceeds that of every competitor
    runner_up: int | None  # the best replacement, if any has a gain above MIN_RELATIVE_GAIN


def estimate_stability(
    scorer: AttributeScorer, feature_weights: FeatureWeights, attribute: int, budget: Budget | None
) -> StabilityEstimate:
    """Compare `attribute` with its best competitors, given the rest of `feature_weights`, on resampled folds.

    The search itself is not repeated, so the stability is an upper estimate. A copy of a selected attribute is not a
    competitor, since selecting it instead would change nothing. Competitors must fit in `budget`.
    """
    other_weights = exclude_attribute(feature_weights, attribute)
    scores = scorer.score_candidates(other_weights, [attribute])
    candidate_mask = scorer.build_candidate_mask(feature_weights)
    if budget:
        candidate_mask &= budget.build_affordable_mask(other_weights)
    candidates = np.flatnonzero(candidate_mask)
    competitors = candidates[np.argsort(-scores.gains[candidates], kind="stable")[:MAX_COMPETITORS]]
    gains_by_fold = scorer.compute_gains_by_fold(other_weights, [attribute, *competitors.tolist()])

    fold_count = len(gains_by_fold)
    fold_probabilities = np.full(fold_count, 1 / fold_count)
    draw_counts = np.random.default_rng(0).multinomial(fold_count, fold_probabilities, BOOTSTRAP_RESAMPLE_COUNT)
    resampled_gains = np.einsum("rf,fa->ra", draw_counts, gains_by_fold)  # BLAS rounding depends on the thread count
    stability = float((resampled_gains[:, 0] > resampled_gains[:, 1:].max(1, initial=0)).mean())

    runner_up_mask = scorer.build_mask(competitors) & (scores.gains > MIN_RELATIVE_GAIN)
    runner_up = scorer.select_best_candidate(scores, runner_up_mask) if runner_up_mask.any() else None
    return StabilityEstimate(stability, runner_up)
