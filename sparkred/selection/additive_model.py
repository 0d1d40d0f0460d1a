"""Score attributes with an additive model of the label, fitted by backfitting on all rows of the sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np

from sparkred.engine.base import Engine
from sparkred.selection.binned_attributes import (
    EXTRA_TERM_COUNT,
    NUMERIC_BIN_COUNT,
    RESIDUAL_TERMS,
    SQUARE_TERM,
    BinnedAttributes,
    Residuals,
)
from sparkred.selection.kernels import MAX_GAP, subtract_effects, sum_by_bin
from sparkred.selection.quantization import QuantizedSample

MAX_BLOCK_VALUES = 1 << 19  # limits the array sizes for one block of attributes
MAX_CATEGORY_BIN_COUNT = 2**15 // MAX_GAP  # the number of category levels that fit in int16
BACKFITTING_SWEEP_COUNT = 2
# One more attribute changes the other effects of a long list little. Lists longer than the first constant are therefore
# refitted in full only if their length is a multiple of the second.
MAX_ALWAYS_REFIT_ATTRIBUTES = 8
FULL_REFIT_INTERVAL = 4
MAX_COVARIANCE_ROWS = 4096  # for estimating the correlation between outputs
RESIDUAL_CACHE_SIZE = 2
SCORE_CACHE_SIZE = 256


@dataclass(frozen=True)
class AdditiveScores:
    """The scores of all attributes when added to a selected set. Gains are fractions of the null model's loss."""

    explained_fraction: float  # by the selected attributes
    gains: np.ndarray  # [attribute]
    z_scores: np.ndarray  # [attribute]
    best_terms: np.ndarray  # [attribute]: the term with that gain, which is the attribute or a contrast it completes
    contrast_gains: np.ndarray  # [contrast]
    contrast_z_scores: np.ndarray  # [contrast]


def _build_standardized_targets(sample: QuantizedSample) -> np.ndarray:
    """Return the regression target or the one-hot classes as [row, output], centered, with a weighted loss of 1."""
    if sample.regression_targets is None:
        targets = np.eye(sample.class_ids.max() + 1)[sample.class_ids]
    else:
        targets = sample.regression_targets[:, None]
    if targets.shape[1] == 2:  # the second of two classes is redundant
        targets = targets[:, :1]
    targets = targets - np.average(targets, 0, sample.weights)
    null_loss = (sample.weights * (targets**2).sum(1)).sum()
    return targets / np.sqrt(null_loss or 1)


def _estimate_effective_output_count(row_terms: np.ndarray) -> float:
    """Return the number of independent outputs that is equivalent to the correlated residuals in `row_terms`."""
    stride = math.ceil(len(row_terms) / MAX_COVARIANCE_ROWS)
    residuals = row_terms[::stride, RESIDUAL_TERMS]
    covariance = np.einsum("ra,rb->ab", residuals, residuals)
    return max(1.0, covariance.trace() ** 2 / ((covariance**2).sum() or 1))


class AdditiveModel:
    """Predicts the label as a sum of one effect per term, and caches its recent fits and scores.

    The *terms* are the selected attributes, and each contrast of two selected attributes. The contrasts of the sample
    are numbered after its attributes.
    """

    def __init__(self, sample: QuantizedSample, engine: Engine) -> None:
        self._attribute_count = len(sample.columns)
        self._contrast_pairs = dict(
            enumerate((contrast.attributes for contrast in sample.contrasts), len(sample.columns))
        )
        self._sample = sample.append_numeric_columns([contrast.levels for contrast in sample.contrasts])
        self._engine = engine
        self._targets = _build_standardized_targets(sample)
        self._get_binned_attribute = cache(lambda attribute: BinnedAttributes(self._sample, [attribute]))
        self._get_residuals = lru_cache(RESIDUAL_CACHE_SIZE)(self._fit_residuals)
        self._get_scores = lru_cache(SCORE_CACHE_SIZE)(self._compute_scores)

    def score_attributes(self, selected_attributes: Sequence[int]) -> AdditiveScores:
        """Score every attribute on the residuals of `selected_attributes`."""
        return self._get_scores(tuple(selected_attributes))

    def compute_explained_fraction(self, selected_attributes: Sequence[int]) -> float:
        """Return the fraction of the null model's loss that `selected_attributes` remove."""
        return self._get_residuals(self._list_terms(selected_attributes)).explained_fraction

    def compute_gain_by_fold(self, selected_attributes: Sequence[int], attribute: int) -> np.ndarray:
        """Return each fold's contribution to the gain of adding `attribute` to `selected_attributes`."""
        residuals = self._get_residuals(self._list_terms(selected_attributes))
        term = self.score_attributes(selected_attributes).best_terms[attribute] if self._contrast_pairs else attribute
        binned_attribute = self._get_binned_attribute(int(term))
        (gain,), (bin_effects,) = binned_attribute.fit_effects(residuals.row_terms, residuals.design_effect)
        row_effects = bin_effects[binned_attribute.bin_indices[0]]
        weighted_effects = self._sample.weights[:, None] * row_effects
        row_gains = (row_effects * (2 * residuals.row_terms[:, RESIDUAL_TERMS] - weighted_effects)).sum(1)
        fold_gains = np.bincount(self._sample.fold_ids, row_gains)
        # These in-sample gains are optimistic, so shift them to sum to the shrunken gain.
        return fold_gains + (gain - fold_gains.sum()) / len(fold_gains)

    def compute_label_design_effect(self) -> float:
        """Return the factor, at least 1, by which the groups inflate the variance of the label's mean."""
        return max(1.0, self._get_residuals(()).design_effect)

    def _list_terms(self, selected_attributes: Sequence[int]) -> tuple[int, ...]:
        """Return `selected_attributes`, each followed by the contrasts that it completes."""
        terms = []
        for attribute in selected_attributes:
            terms.append(attribute)
            terms += [
                term for term, pair in self._contrast_pairs.items() if attribute in pair and set(pair).issubset(terms)
            ]
        return tuple(terms)

    @cached_property
    def _binned_blocks(self) -> list[tuple[np.ndarray, BinnedAttributes]]:
        """The indices and bins of all attributes, in blocks of limited size.

        High-cardinality attributes get their own blocks, since all attributes of a block have the same bin count.
        """
        sample = self._sample
        is_high_cardinality = ~sample.numeric_mask & (sample.columns.max(1) // MAX_GAP >= NUMERIC_BIN_COUNT)
        term_count = self._targets.shape[1] + EXTRA_TERM_COUNT
        blocks = []
        for attributes, bin_count in (
            (np.flatnonzero(~is_high_cardinality), NUMERIC_BIN_COUNT),
            (np.flatnonzero(is_high_cardinality), MAX_CATEGORY_BIN_COUNT),
        ):
            block_size = max(1, MAX_BLOCK_VALUES // max(sample.row_count, bin_count * term_count))
            blocks += [attributes[start : start + block_size] for start in range(0, len(attributes), block_size)]
        return self._engine.map_on_driver(
            lambda block: (block, BinnedAttributes(sample, block.tolist())), blocks, "Binning"
        )

    def _compute_design_effect(self, row_terms: np.ndarray) -> float:
        """Return the ratio of the squared group sums of the residuals in `row_terms` to their squares by row."""
        group_ids = self._sample.group_ids
        group_count = group_ids.max() + 1
        if group_count == len(group_ids):
            return 1.0
        group_sums = np.zeros((1, group_count, row_terms.shape[1]))
        sum_by_bin(group_ids[None], row_terms, group_sums)
        return float((group_sums[..., RESIDUAL_TERMS] ** 2).sum() / (group_sums[..., SQUARE_TERM].sum() or 1))

    def _fit_residuals(self, attributes: tuple[int, ...]) -> Residuals:
        """Fit `attributes` by backfitting: each in turn to the residuals of the others."""
        weights = self._sample.weights
        if len(attributes) > MAX_ALWAYS_REFIT_ATTRIBUTES and len(attributes) % FULL_REFIT_INTERVAL:
            previous_residuals = self._get_residuals(attributes[:-1])
            row_terms = previous_residuals.row_terms.copy()
            explained_fraction = previous_residuals.explained_fraction
            fit_order = attributes[-1:]
        else:
            # Subtracting the negated targets, with one bin per row, initializes the residuals and their squares.
            row_terms = np.zeros((len(weights), self._targets.shape[1] + EXTRA_TERM_COUNT))
            subtract_effects(np.arange(len(weights), dtype=np.int32), -self._targets, weights, row_terms)
            explained_fraction = 0.0
            fit_order = attributes * min(BACKFITTING_SWEEP_COUNT, len(attributes))
        for attribute in fit_order:
            binned_attribute = self._get_binned_attribute(attribute)
            (gain,), (effects,) = binned_attribute.fit_effects(row_terms, self._compute_design_effect(row_terms))
            subtract_effects(binned_attribute.bin_indices[0], effects, weights, row_terms)
            explained_fraction += gain
        return Residuals(
            row_terms=row_terms,
            explained_fraction=min(explained_fraction, 1.0),
            effective_output_count=_estimate_effective_output_count(row_terms),
            design_effect=self._compute_design_effect(row_terms),
        )

    def _compute_scores(self, selected_attributes: tuple[int, ...]) -> AdditiveScores:
        """Score all blocks of attributes in parallel on the residuals of `selected_attributes`."""
        residuals = self._get_residuals(self._list_terms(selected_attributes))
        block_scores = self._engine.map_on_driver(
            lambda block: block[1].compute_gains_and_z_scores(residuals), self._binned_blocks, "Selecting"
        )
        gains = np.empty(len(self._sample.columns))
        z_scores = np.empty(len(self._sample.columns))
        for (attributes, _), (block_gains, block_z_scores) in zip(self._binned_blocks, block_scores, strict=True):
            gains[attributes] = block_gains
            z_scores[attributes] = block_z_scores
        attribute_count = self._attribute_count
        best_terms = np.arange(attribute_count)
        for term, pair in self._contrast_pairs.items():
            match [attribute for attribute in pair if attribute not in selected_attributes]:
                case [attribute] if gains[term] > gains[best_terms[attribute]]:
                    best_terms[attribute] = term
        return AdditiveScores(
            explained_fraction=residuals.explained_fraction,
            gains=gains[best_terms],
            z_scores=z_scores[best_terms],
            best_terms=best_terms,
            contrast_gains=gains[attribute_count:],
            contrast_z_scores=z_scores[attribute_count:],
        )
