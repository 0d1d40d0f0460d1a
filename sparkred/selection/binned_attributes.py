"""Estimate and test the effect of single attributes on residuals, from sums by bin.

The sums are decomposed into *components*. A numeric attribute has four that consist of basis functions (missingness,
linear, quadratic, and cubic with quartic), and a remainder. A categorical attribute has only the remainder, split into
*tiers* by category frequency. Each component is shrunk by the part that noise would explain (James-Stein), so that an
attribute gains nothing merely by having many values.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparkred.selection.kernels import MAX_GAP, sum_by_bin
from sparkred.selection.quantization import QuantizedSample

LEVELS_PER_BIN = 4
NUMERIC_BIN_COUNT = 1 + 2 * MAX_GAP // LEVELS_PER_BIN  # bin 0 is for missing values
# [component, basis function]. The basis functions are missingness, then the first four powers of the level.
COMPONENT_BASIS_MASKS = np.array([[1, 0, 0, 0, 0], [0, 1, 0, 0, 0], [0, 0, 1, 0, 0], [0, 0, 0, 1, 1]], float)
# [test, basis function]. Each test of a numeric attribute includes one more component; further tests use the bins.
NESTED_TEST_MASKS = np.cumsum(COMPONENT_BASIS_MASKS, 0)[1:]
# The first bin of each tier. Categories are ordered by frequency, and each rare one carries less information.
FREQUENCY_TIER_STARTS = (0, NUMERIC_BIN_COUNT, 4 * NUMERIC_BIN_COUNT)
MIN_BASIS_SQUARED_NORM = 1e-9  # a basis function with a smaller norm is linearly dependent on the previous ones
MIN_SUM_OF_SQUARES = 1e-12  # a component that explains less is rounding error
MIN_CORRECTION_Z_SCORE = 2  # the lower limit of the z-score in the denominator of the multiple-test correction

# Indices into the last axis of `Residuals.row_terms`, and of its sums by bin.
RESIDUAL_TERMS = slice(None, -2)  # the weighted residual of each output
SQUARE_TERM = -2  # the sum of their squares
FOURTH_POWER_TERM = -1  # the square of that sum
EXTRA_TERM_COUNT = 2


def divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide elementwise, with a result of 0 wherever `denominator` is not positive."""
    quotient = np.zeros(np.broadcast_shapes(numerator.shape, denominator.shape))
    return np.divide(numerator, denominator, out=quotient, where=denominator > 0)


def compute_chi_squared_z_scores(
    relative_excess: np.ndarray, degrees_of_freedom: np.ndarray, output_count: float
) -> np.ndarray:
    """Return the z-scores of chi-squared statistics that exceed their means by the fraction `relative_excess`."""
    # Wilson-Hilferty: the cube root of chi-squared over its degrees of freedom is approximately normal.
    variance = 2 / (9 * np.maximum(degrees_of_freedom, 1) * output_count)
    return np.asarray((np.cbrt(1 + relative_excess) - 1 + variance) / np.sqrt(variance))


@dataclass(frozen=True)
class Residuals:
    """The residuals of an additive model. The target is scaled so that the null model has a weighted loss of 1.

    An *output* is the regression target, or the indicator of one class.
    """

    row_terms: np.ndarray  # [row, output + EXTRA_TERM_COUNT]: see RESIDUAL_TERMS, SQUARE_TERM and FOURTH_POWER_TERM
    explained_fraction: float
    effective_output_count: float  # the equivalent number of independent outputs
    design_effect: float  # the factor by which correlation within groups inflates the variance of the residuals' sum


class BinnedAttributes:
    """The `attributes` of a `sample`, with their rows assigned to bins."""

    def __init__(self, sample: QuantizedSample, attributes: Sequence[int]) -> None:
        columns = sample.columns[list(attributes)]
        numeric_mask = sample.numeric_mask[list(attributes)]
        value_bins = np.where(numeric_mask[:, None], columns // LEVELS_PER_BIN, columns // MAX_GAP)
        self.bin_indices = np.maximum(value_bins + 1, 0).astype(np.int32)  # [attribute, row]
        self._bin_count = int(self.bin_indices.max()) + 1
        if numeric_mask.any():
            self._bin_count = max(self._bin_count, NUMERIC_BIN_COUNT)
        weight_terms = np.column_stack([sample.weights, np.ones(sample.row_count), sample.weights**2])
        weight_sums = self._sum_terms_by_bin(weight_terms)
        self._bin_weights = weight_sums[..., 0]
        # [attribute, bin, 2]: each bin's fraction of the noise, under two assumptions. It is proportional to the row
        # count if the weights depend on the label, and to the squared weights if they depend on the bin.
        self._noise_fractions = weight_sums[..., 1:] / weight_sums[..., 1:].sum(1, keepdims=True)
        self._basis = self._build_orthonormal_basis() * numeric_mask[:, None, None]
        tier_by_bin = np.searchsorted(FREQUENCY_TIER_STARTS, np.arange(self._bin_count), "right") - 1
        self._tier_indicators = np.eye(tier_by_bin[-1] + 1)[tier_by_bin]  # [bin, tier]
        self._intraclass_correlations = _estimate_intraclass_correlations(sample, columns, numeric_mask)

    def fit_effects(self, row_terms: np.ndarray, design_effect: float) -> tuple[np.ndarray, np.ndarray]:
        """Fit each attribute separately to the residuals in `row_terms`, whose groups have `design_effect`.

        Returns:
            The gains [attribute] and the shrunken effects [attribute, bin, output].
        """
        return self._estimate_shrunken_effects(self._sum_terms_by_bin(row_terms), design_effect)

    def compute_gains_and_z_scores(self, residuals: Residuals) -> tuple[np.ndarray, np.ndarray]:
        """Return each attribute's gain on `residuals`, and the z-score of its best test, corrected for their number."""
        bin_sums = self._sum_terms_by_bin(residuals.row_terms)
        excess, excess_variance, degrees_of_freedom = self._compute_test_statistics(bin_sums, residuals)
        # If a few rows dominate, the statistic has a heavier tail than chi-squared; its variance shows by how much.
        tail_scale = (1 + np.sqrt(np.maximum(divide_or_zero(excess_variance, degrees_of_freedom), 1))) / 2
        relative_excess = divide_or_zero(excess, tail_scale * degrees_of_freedom)
        z_scores = compute_chi_squared_z_scores(
            relative_excess, degrees_of_freedom, residuals.effective_output_count
        ).max(1)
        # Each nested test shares about half of its information with the previous one.
        effective_test_counts = 1 + np.count_nonzero(np.diff(degrees_of_freedom), axis=1) / 2
        corrections = np.log(effective_test_counts) / np.maximum(z_scores, MIN_CORRECTION_Z_SCORE)
        gains, _ = self._estimate_shrunken_effects(bin_sums, residuals.design_effect)
        return gains, z_scores - corrections

    def _sum_terms_by_bin(self, row_terms: np.ndarray) -> np.ndarray:
        """Sum `row_terms` [row, term] into an array [attribute, bin, term]."""
        bin_sums = np.zeros((len(self.bin_indices), self._bin_count, row_terms.shape[1]))
        sum_by_bin(self.bin_indices, row_terms, bin_sums)
        return bin_sums

    def _build_orthonormal_basis(self) -> np.ndarray:
        """Return the basis [attribute, function, bin], orthonormalized under the bin weights by Gram-Schmidt.

        All functions are orthogonal to the constant. One that depends linearly on the previous ones is all zeros.
        """
        bins = np.arange(self._bin_count)
        is_present = bins > 0
        positions = np.minimum(bins * 2 / NUMERIC_BIN_COUNT - 1, 1)  # scaled to [-1, 1]
        monomials = [is_present * positions**power for power in range(COMPONENT_BASIS_MASKS.shape[1])]
        basis: list[np.ndarray] = []
        for raw_function in [np.ones(self._bin_count), *monomials]:
            function = np.broadcast_to(raw_function, self._bin_weights.shape)
            for previous_function in basis:
                projection = (self._bin_weights * function * previous_function).sum(1, keepdims=True)
                function = function - previous_function * projection
            squared_norm = (self._bin_weights * function**2).sum(1, keepdims=True)
            norm = np.sqrt(squared_norm) * (squared_norm > MIN_BASIS_SQUARED_NORM)
            basis.append(divide_or_zero(function, norm))
        return np.stack(basis[1:], 1)

    def _compute_variance_inflation(self, design_effect: float) -> np.ndarray:
        """Return the Moulton factor [attribute, 1], given the residuals' `design_effect`.

        Groups add noise to the extent that both the residuals and the attribute are correlated within them.
        """
        return (1 + self._intraclass_correlations * max(design_effect - 1, 0))[:, None]

    def _estimate_shrunken_effects(self, bin_sums: np.ndarray, design_effect: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the gains [attribute] and effects [attribute, bin, output] for `bin_sums` [attribute, bin, term]."""
        residual_sums = bin_sums[..., RESIDUAL_TERMS]
        square_sums = bin_sums[..., SQUARE_TERM]
        coefficients = self._basis @ residual_sums
        bin_means = divide_or_zero(residual_sums, self._bin_weights[..., None])

        # The sum of squares that each component explains, and its expected value under pure noise.
        basis_explained = (coefficients**2).sum(2) @ COMPONENT_BASIS_MASKS.T
        basis_noise = (self._basis**2 * square_sums[:, None]).sum(2) @ COMPONENT_BASIS_MASKS.T
        tier_explained = (bin_means * residual_sums).sum(2) @ self._tier_indicators
        total_weights = self._bin_weights.sum(1, keepdims=True)
        bin_noise = divide_or_zero(square_sums, self._bin_weights) - square_sums / total_weights
        tier_noise = bin_noise @ self._tier_indicators
        # The first tier contains all numeric bins, so it keeps only what the basis functions do not explain.
        tier_explained[:, 0] -= basis_explained.sum(1)
        tier_noise[:, 0] -= basis_noise.sum(1)
        explained = np.hstack([basis_explained, tier_explained])
        noise = np.hstack([basis_noise, np.maximum(tier_noise, 0)]) * self._compute_variance_inflation(design_effect)

        shrinkage = divide_or_zero(np.maximum(explained - noise, 0), explained * (explained > MIN_SUM_OF_SQUARES))
        basis_shrinkage = shrinkage[:, : len(COMPONENT_BASIS_MASKS)]
        tier_shrinkage = shrinkage[:, len(COMPONENT_BASIS_MASKS) :]
        # The shrunken bin means already include the basis components at the first tier's factor: add the difference.
        tier_effects = (tier_shrinkage @ self._tier_indicators.T)[..., None] * bin_means
        extra_shrinkage = (basis_shrinkage - tier_shrinkage[:, :1]) @ COMPONENT_BASIS_MASKS
        effects = tier_effects + self._basis.swapaxes(1, 2) @ (extra_shrinkage[..., None] * coefficients)
        effects -= self._bin_weights[:, None] @ effects / self._bin_weights[0].sum()  # center them
        return (shrinkage**2 * explained).sum(1), effects

    def _compute_test_statistics(
        self, bin_sums: np.ndarray, residuals: Residuals
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return, each as [attribute, test], chi-squared minus its mean, its variance, and its degrees of freedom.

        The tests are those of `NESTED_TEST_MASKS`, followed by one on all bins up to each tier.
        """
        variance_inflation = self._compute_variance_inflation(residuals.design_effect)
        residual_sums = bin_sums[..., RESIDUAL_TERMS]
        square_sums = bin_sums[..., SQUARE_TERM:FOURTH_POWER_TERM]  # slices keep the last axis
        fourth_power_sums = bin_sums[..., FOURTH_POWER_TERM:]
        squared_basis = self._basis**2
        noise = self._noise_fractions * residuals.row_terms[:, SQUARE_TERM].sum()
        basis_statistics = _compute_pair_statistics(
            self._basis @ residual_sums,
            squared_basis @ square_sums,
            squared_basis**2 @ fourth_power_sums,
            squared_basis @ noise,
            variance_inflation,
        )
        bin_statistics = _compute_pair_statistics(
            residual_sums, square_sums, fourth_power_sums, noise, variance_inflation
        )
        basis_tests = basis_statistics @ NESTED_TEST_MASKS.T
        tier_tests = (bin_statistics @ self._tier_indicators).cumsum(2)
        excess, excess_variance, degrees_of_freedom = np.concatenate([basis_tests, tier_tests], 2)
        # The residuals sum to 0, which removes one degree of freedom from the tests on bins.
        excess[:, len(NESTED_TEST_MASKS) :] += 1
        degrees_of_freedom[:, len(NESTED_TEST_MASKS) :] -= 1
        return excess, excess_variance, degrees_of_freedom


def _compute_pair_statistics(
    residual_sums: np.ndarray,
    square_sums: np.ndarray,
    fourth_power_sums: np.ndarray,
    noise: np.ndarray,
    variance_inflation: np.ndarray,
) -> np.ndarray:
    """Measure how much the residuals of different rows agree within each bin, or along each basis function.

    Returns:
        An array [3, attribute, bin or function]: the sum of the residuals' products over pairs of different rows, an
        estimate of its variance, and 1 if there are any rows. The first two are in units of the expected `noise`, so
        that under the null hypothesis the first is chi-squared minus its mean.
    """
    expected_noise = noise.max(2)
    pair_products = (residual_sums**2).sum(2) / variance_inflation - square_sums[..., 0]
    squared_pair_products = square_sums[..., 0] ** 2 - fourth_power_sums[..., 0]
    excess = divide_or_zero(pair_products, expected_noise)
    excess_variance = divide_or_zero(squared_pair_products, expected_noise**2)
    return np.stack([excess, excess_variance, expected_noise > 0])


def _estimate_intraclass_correlations(
    sample: QuantizedSample, columns: np.ndarray, numeric_mask: np.ndarray
) -> np.ndarray:
    """Return, for each of `columns`, 1 if it is constant within the groups of `sample`, and about 0 if independent."""
    if sample.group_ids.max() + 1 == sample.row_count:
        return np.zeros(len(columns))
    shuffled_rows = np.random.default_rng(0).permutation(sample.row_count)
    grouped_rows = shuffled_rows[np.argsort(sample.group_ids[shuffled_rows], kind="stable")]
    pair_starts = np.flatnonzero(np.diff(sample.group_ids[grouped_rows]) == 0)  # the next row is in the same group

    def compute_mean_squared_distance(left_rows: np.ndarray, right_rows: np.ndarray) -> np.ndarray:
        differences = columns.take(left_rows, 1) - columns.take(right_rows, 1)
        return np.square(np.where(numeric_mask[:, None], differences, differences != 0), dtype=float).mean(1)

    within_group_distances = compute_mean_squared_distance(grouped_rows[pair_starts], grouped_rows[pair_starts + 1])
    overall_distances = compute_mean_squared_distance(shuffled_rows[1:], shuffled_rows[:-1])
    return np.maximum(1 - divide_or_zero(within_group_distances, overall_distances), 0)
