"""Score candidate attributes given the selected ones, test them for significance, and rank them.

A candidate's gain is the increase in the combined explained fraction of the additive model and the neighbor model. The
model that fits the table better has most of the weight in that combination.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from statistics import NormalDist

import numpy as np

from sparkred.engine.base import Engine
from sparkred.selection.additive_model import AdditiveModel
from sparkred.selection.neighbor_model import FeatureWeights, NeighborModel
from sparkred.selection.quantization import DUPLICATE_SIMILARITY_THRESHOLD, QuantizedSample

SIGNIFICANCE_LEVEL = 0.025  # the probability, at each step, that any irrelevant attribute is found significant
CRITICAL_Z_SCORE = -NormalDist().inv_cdf(SIGNIFICANCE_LEVEL)
ASYMPTOTIC_Z_SCORE_THRESHOLD = 8  # above this, the Šidák correction uses the asymptotic form of the normal tail
MIN_RELATIVE_GAIN = 0.002  # of the explained fraction; a smaller gain does not justify a column, even if significant
SHORTLIST_SIZE = 47  # on a wider table, the neighbor model scores only this many attributes at each step
# The highest index in the weight grid at which an attribute is added. The largest weight detects fine patterns, but
# would leave too few neighbors for scoring later attributes.
MAX_INITIAL_WEIGHT_INDEX = 3
# Coefficients of the two heuristics that break near ties when no candidate is eligible. Both decay as 1 / sqrt(rows).
MARGINAL_GAIN_TIE_WEIGHT = 2.5
CORRELATION_TIE_WEIGHT = 0.8
MEAN_BLEND_FRACTION = 0.25  # the weight of the mean of both models, so that a gain in only the worse one still counts
MIN_UNEXPLAINED_FRACTION = 1e-9  # keeps the logarithm of a loss finite
FINITE_DIFFERENCE_STEP = 1e-6
CANDIDATE_CACHE_SIZE = 64


def compute_critical_z_score(comparison_count: float) -> float:
    """Return the z-score that the best of `comparison_count` null tests exceeds with `SIGNIFICANCE_LEVEL`."""
    per_comparison_level = -math.expm1(math.log1p(-SIGNIFICANCE_LEVEL) / max(comparison_count, 1))
    return -NormalDist().inv_cdf(per_comparison_level)


def apply_sidak_correction(comparison_count: float, z_score: float) -> float:
    """Return the z-score, at least 0, that is as rare in one test as `z_score` is in the best of `comparison_count`."""
    comparison_count = max(comparison_count, 1)
    if z_score > ASYMPTOTIC_Z_SCORE_THRESHOLD:
        return math.sqrt(max(z_score**2 - 2 * math.log(comparison_count), 0))
    p_value = math.erfc(max(z_score, 0) / math.sqrt(2)) / 2
    adjusted_p_value = -math.expm1(comparison_count * math.log1p(-p_value))
    return -NormalDist().inv_cdf(adjusted_p_value) if adjusted_p_value < 0.5 else 0.0


@dataclass(frozen=True)
class CandidateScores:
    """The scores of adding each attribute to a selected set. Every array is indexed by attribute."""

    explained_fraction: float  # by the selected attributes
    gains: np.ndarray  # fractions of the null model's loss
    # Like `gains`, but the neighbor model's best gain is averaged with its mean over all but the smallest weight.
    ranking_scores: np.ndarray
    z_scores: np.ndarray  # of the gain, in the model where it is higher
    comparison_counts: np.ndarray  # the number of comparisons that each z-score must be corrected for
    significant_mask: np.ndarray
    best_weights: np.ndarray  # the best feature weight in the neighbor model
    improves_neighbor_model: np.ndarray
    neighbor_gain_fractions: np.ndarray  # the derivative of the gain by the neighbor model's gain
    min_relative_gain: float = MIN_RELATIVE_GAIN

    @cached_property
    def eligible_mask(self) -> np.ndarray:
        """A mask of the attributes that are significant and exceed `min_relative_gain`."""
        return self.significant_mask & (self.gains > self.min_relative_gain * max(self.explained_fraction, 0))

    def compute_adjusted_z_score(self, attribute: int) -> float:
        """Return the z-score of `attribute` after multiple-test correction, for comparison with `CRITICAL_Z_SCORE`."""
        return apply_sidak_correction(self.comparison_counts[attribute], self.z_scores[attribute])

    def get_effective_weight(self, attribute: int) -> float:
        """Return the best feature weight of `attribute`, or 0 if it only adds noise to the neighbor model."""
        return float(self.best_weights[attribute]) if self.improves_neighbor_model[attribute] else 0.0


class AttributeScorer:
    """Scores and ranks the attributes of one sample of rows.

    `screened_out_count` is the number of columns that screening rejected. They count as comparisons in every test.
    """

    def __init__(self, sample: QuantizedSample, engine: Engine, screened_out_count: int = 0) -> None:
        self.engine = engine
        self.sample = sample
        self.additive_model = AdditiveModel(sample, engine)
        self.neighbor_model = NeighborModel(sample, engine, self.additive_model.compute_label_design_effect())
        self.attribute_count = len(sample.columns)
        self.comparison_count = int(sample.nonconstant_mask.sum()) + screened_out_count
        self._screened_out_count = screened_out_count
        self._get_similarity = cache(self._compute_similarity)
        self._get_candidate_scores = lru_cache(CANDIDATE_CACHE_SIZE)(self._compute_candidate_scores)

    @cached_property
    def marginally_significant_mask(self) -> np.ndarray:
        """A mask of the attributes that are significant on their own. The first access scans the sample."""
        return self.additive_model.score_attributes(()).z_scores > compute_critical_z_score(self.comparison_count)

    def score_candidates(
        self, feature_weights: FeatureWeights, required_attributes: Iterable[int] = ()
    ) -> CandidateScores:
        """Score the addition of each attribute to those in `feature_weights`.

        On a wide table, the neighbor model scores only a shortlist, which always includes `required_attributes`.
        """
        if self.attribute_count <= SHORTLIST_SIZE:
            required_attributes = ()  # all attributes are scored, so one cache entry serves every caller
        return self._get_candidate_scores(tuple(feature_weights.items()), frozenset(required_attributes))

    def compute_explained_fraction(self, feature_weights: FeatureWeights) -> float:
        """Return the combined explained fraction of both models with the attributes in `feature_weights`."""
        additive_explained = self.additive_model.compute_explained_fraction(list(feature_weights))
        neighbor_explained = self.neighbor_model.score_attributes(feature_weights).explained_by_fold.sum()
        return float(self.combine_explained_fractions(additive_explained, neighbor_explained))

    def combine_explained_fractions(
        self, additive_explained: np.ndarray | float, neighbor_explained: np.ndarray | float
    ) -> np.ndarray:
        """Combine `additive_explained` and `neighbor_explained` into one explained fraction.

        The combined loss is a geometric mean of the models' losses, weighted toward the lower one.
        """
        additive_score = -np.log(np.maximum(1 - additive_explained, MIN_UNEXPLAINED_FRACTION))
        neighbor_score = -np.log(np.maximum(1 - neighbor_explained, MIN_UNEXPLAINED_FRACTION))
        neighbor_row_count = self.neighbor_model.row_count
        temperature = 1 / math.sqrt(neighbor_row_count)  # about the sampling error of the neighbor model
        neighbor_prior = neighbor_row_count / (neighbor_row_count + self.sample.row_count)
        smooth_maximum = temperature * np.logaddexp(
            additive_score / temperature + math.log1p(-neighbor_prior),
            neighbor_score / temperature + math.log(neighbor_prior),
        )
        mean_score = (1 - neighbor_prior) * additive_score + neighbor_prior * neighbor_score
        return -np.expm1(-(1 - MEAN_BLEND_FRACTION) * smooth_maximum - MEAN_BLEND_FRACTION * mean_score)

    def compute_gains_by_fold(self, feature_weights: FeatureWeights, attributes: list[int]) -> np.ndarray:
        """Split the gain of adding each of `attributes` to `feature_weights` by fold, as an array [fold, attribute]."""
        scores = self.score_candidates(feature_weights, attributes)
        grid_gains = self.neighbor_model.score_attributes(feature_weights, attributes).gains_by_fold
        best_weight_indices = grid_gains.sum(0).argmax(0)
        neighbor_gains = grid_gains[:, best_weight_indices, np.arange(len(attributes))]
        additive_gains = np.column_stack(
            [self.additive_model.compute_gain_by_fold(list(feature_weights), attribute) for attribute in attributes]
        )
        fold_gains = additive_gains + scores.neighbor_gain_fractions[attributes] * (neighbor_gains - additive_gains)
        # The linear combination is approximate, so shift it to sum to the exact gains.
        return fold_gains + (scores.gains[attributes] - fold_gains.sum(0)) / len(fold_gains)

    def build_mask(self, attributes: Iterable[int]) -> np.ndarray:
        """Return a boolean array over all attributes that is True at `attributes`."""
        mask = np.zeros(self.attribute_count, bool)
        mask[list(attributes)] = True
        return mask

    def build_candidate_mask(self, selected_attributes: Collection[int]) -> np.ndarray:
        """Return a mask of the attributes that are not constant, not in `selected_attributes`, and no copy of one."""
        similarities = [np.zeros(self.attribute_count), *map(self._get_similarity, selected_attributes)]
        is_distinct = np.max(similarities, axis=0) <= DUPLICATE_SIMILARITY_THRESHOLD
        return self.sample.nonconstant_mask & ~self.build_mask(selected_attributes) & is_distinct

    def select_best_candidate(self, scores: CandidateScores, allowed_mask: np.ndarray) -> int:
        """Return the eligible attribute in `allowed_mask` that ranks highest in `scores`.

        If none is eligible, the labels cannot decide, so heuristics break near ties among all allowed attributes.
        """
        eligible_mask = allowed_mask & scores.eligible_mask
        if eligible_mask.any():
            return int(np.where(eligible_mask, scores.ranking_scores, -np.inf).argmax())
        return int(np.where(allowed_mask, scores.ranking_scores + self._tie_break_scores, -np.inf).argmax())

    def _compute_similarity(self, attribute: int) -> np.ndarray:
        """Return the similarity of `attribute` to every attribute, or 0 to one with which it has a contrast."""
        similarities = self.sample.compute_similarity(attribute)
        for contrast in self.sample.contrasts:
            if attribute in contrast.attributes:
                similarities[[member for member in contrast.attributes if member != attribute]] = 0
        return similarities

    @cached_property
    def _tie_break_scores(self) -> np.ndarray:
        """A small bonus for each attribute that has gain on its own, or correlates with others when few do."""
        # If nearly all columns are independent noise, the few correlated ones are the likely signal.
        # That does not hold for the survivors of screening: rare values correlate by chance in a sample of pairs.
        correlated_mask = self.build_mask(()) if self._screened_out_count else self.sample.correlated_mask
        correlated_fraction = correlated_mask[self.sample.nonconstant_mask].sum() / self.attribute_count
        correlation_scores = correlated_mask * (1 - correlated_fraction) ** 2
        marginal_gains = self.additive_model.score_attributes(()).gains
        bonuses = MARGINAL_GAIN_TIE_WEIGHT * marginal_gains + CORRELATION_TIE_WEIGHT * correlation_scores
        return bonuses / math.sqrt(self.sample.row_count)

    def _build_shortlist(self, feature_weights: FeatureWeights, required_attributes: Collection[int]) -> list[int]:
        """Return the attributes for the neighbor model to score.

        On a wide table these are the attributes in `feature_weights`, the `required_attributes`, and the best
        candidates, taken alternately by neighbor gradient and by additive gain.
        """
        if self.attribute_count <= SHORTLIST_SIZE:
            return list(range(self.attribute_count))
        gradient_z_scores = self.neighbor_model.score_gradients(feature_weights, range(self.attribute_count))
        additive_gains = self.additive_model.score_attributes(list(feature_weights)).gains
        candidate_mask = self.build_candidate_mask(feature_weights)
        criteria = np.where(candidate_mask, [gradient_z_scores, additive_gains], -np.inf)
        rankings = np.argsort(-criteria, axis=1, kind="stable")
        interleaved_ranking = rankings.T.ravel()[: 2 * SHORTLIST_SIZE].tolist()
        candidate_count = SHORTLIST_SIZE - min(len(feature_weights), SHORTLIST_SIZE // 2)
        best_candidates = list(dict.fromkeys(interleaved_ranking))[:candidate_count]
        return sorted({*feature_weights, *required_attributes, *best_candidates})

    def _count_comparisons(self, feature_weights: FeatureWeights) -> tuple[np.ndarray, np.ndarray]:
        """Return each attribute's number of comparisons and critical z-score, given the selected `feature_weights`.

        An attribute that is significant on its own is known not to be noise. After the first step, it is therefore
        corrected only for the other candidates that are also significant on their own.
        """
        known_signal_mask = self.marginally_significant_mask if feature_weights else self.build_mask(())
        known_signal_count = int(np.count_nonzero(known_signal_mask & self.build_candidate_mask(feature_weights)))
        comparison_counts = np.where(known_signal_mask, known_signal_count, self.comparison_count)
        critical_z_scores = np.where(
            known_signal_mask,
            compute_critical_z_score(known_signal_count),
            compute_critical_z_score(self.comparison_count),
        )
        return comparison_counts, critical_z_scores

    def _compute_candidate_scores(
        self, weight_items: tuple[tuple[int, float], ...], required_attributes: frozenset[int]
    ) -> CandidateScores:
        """Implement `score_candidates`, with the feature weights as the hashable `weight_items`."""
        feature_weights = dict(weight_items)
        shortlist = self._build_shortlist(feature_weights, required_attributes)
        additive_scores = self.additive_model.score_attributes(list(feature_weights))
        neighbor_scores = self.neighbor_model.score_attributes(feature_weights, shortlist)
        weight_grid = self.neighbor_model.weight_grid

        # [index in the weight grid, attribute]. Attributes outside the shortlist get its lowest gain, at most 0.
        shortlist_gains = neighbor_scores.gains_by_fold.sum(0)
        grid_gains = np.full((len(weight_grid), self.attribute_count), min(shortlist_gains.min(), 0.0))
        grid_gains[:, shortlist] = shortlist_gains
        neighbor_gains = grid_gains.max(0)
        smoothed_neighbor_gains = (neighbor_gains + grid_gains[1:].mean(0)) / 2

        combine = self.combine_explained_fractions
        neighbor_baseline = neighbor_scores.explained_by_fold.sum()
        baseline = float(combine(additive_scores.explained_fraction, neighbor_baseline))
        additive_explained = additive_scores.explained_fraction + additive_scores.gains
        neighbor_explained = neighbor_baseline + np.maximum(neighbor_gains, 0)  # a harmful attribute gets weight 0
        explained = combine(additive_explained, neighbor_explained)
        smoothed_explained = combine(additive_explained, neighbor_baseline + smoothed_neighbor_gains)
        perturbed_explained = combine(additive_explained, neighbor_explained + FINITE_DIFFERENCE_STEP)

        z_scores = additive_scores.z_scores.copy()
        neighbor_z_scores = self.neighbor_model.compute_z_scores(neighbor_scores.gains_by_fold).max(0)
        z_scores[shortlist] = np.maximum(z_scores[shortlist], neighbor_z_scores)
        comparison_counts, critical_z_scores = self._count_comparisons(feature_weights)
        return CandidateScores(
            explained_fraction=baseline,
            gains=explained - baseline,
            ranking_scores=smoothed_explained - baseline,
            z_scores=z_scores,
            comparison_counts=comparison_counts,
            significant_mask=(z_scores > critical_z_scores) & (explained > baseline),
            best_weights=weight_grid[np.minimum(grid_gains.argmax(0), MAX_INITIAL_WEIGHT_INDEX)],
            improves_neighbor_model=neighbor_gains > 0,
            neighbor_gain_fractions=(perturbed_explained - explained) / FINITE_DIFFERENCE_STEP,
        )
