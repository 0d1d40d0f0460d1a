"""Find pairs of strongly correlated numeric attributes whose difference predicts the label.

Such attributes, like a scheduled and an actual time, have nearly the same levels, so neither model can resolve their
difference. The *contrast* of a pair is that difference, computed from the raw values and then quantized like a column.
"""

import math
from dataclasses import replace

import numpy as np

from sparkred.engine.base import Engine
from sparkred.selection.additive_model import AdditiveModel
from sparkred.selection.kernels import MISSING_LEVEL
from sparkred.selection.quantization import MAX_CORRELATION_COLUMNS, Contrast, QuantizedSample, quantize_column
from sparkred.selection.scorer import compute_critical_z_score

MIN_CORRELATION = 0.7  # a few outliers, such as clock times past midnight, can lower the correlation this far
MAX_PARTNERS = 3  # per attribute, which keeps the number of pairs linear in the number of attributes
MAX_CORRELATION_ROWS = 512  # few enough that the products of levels sum exactly in float32
MAX_SCREENING_ROWS = 2048
MAX_CONTRASTS = 8  # this many pairs pass the screening, and are tested on all rows
MIN_CONTRAST_GAIN = 0.01  # beyond the two attributes, as a fraction of the null model's loss

AttributePair = tuple[int, int]


def _select_spaced_rows(sample: QuantizedSample, max_row_count: int) -> np.ndarray:
    """Return up to `max_row_count` evenly spaced rows of `sample`, which are a stratified random subsample."""
    return np.arange(0, sample.row_count, math.ceil(sample.row_count / max_row_count))


def _find_correlated_pairs(sample: QuantizedSample) -> list[AttributePair]:
    """Pair each numeric attribute of `sample` with up to `MAX_PARTNERS` others whose levels correlate most with it."""
    attributes = np.flatnonzero(sample.numeric_mask & sample.nonconstant_mask)
    if not 2 <= len(attributes) <= MAX_CORRELATION_COLUMNS:
        return []
    levels = sample.columns[np.ix_(attributes, _select_spaced_rows(sample, MAX_CORRELATION_ROWS))]
    is_present = levels != MISSING_LEVEL
    means = (levels * is_present).sum(1) // np.maximum(is_present.sum(1), 1)
    deviations = ((levels - means[:, None]) * is_present).astype(np.float32)
    square_sums = deviations**2 @ is_present.T.astype(np.float32)  # over the rows in which both are present
    correlations = np.abs(deviations @ deviations.T) / np.sqrt(np.maximum(square_sums * square_sums.T, 1))
    np.fill_diagonal(correlations, 0)
    pairs = set()
    for index in np.flatnonzero(correlations.max(1) > MIN_CORRELATION):
        for partner in np.argsort(-correlations[index], kind="stable")[:MAX_PARTNERS]:
            if correlations[index, partner] > MIN_CORRELATION:
                pairs.add((int(attributes[min(index, partner)]), int(attributes[max(index, partner)])))
    return sorted(pairs)


def _is_nondecreasing(first_values: np.ndarray, second_values: np.ndarray) -> bool:
    """Return whether no two rows are in opposite orders under `first_values` and `second_values`."""
    return bool((np.diff(second_values[np.lexsort((second_values, first_values))]) >= 0).all())


def _quantize_difference(first_values: np.ndarray, second_values: np.ndarray) -> np.ndarray | None:
    """Return the levels of `second_values` minus a multiple of `first_values`, or None if one is a copy of the other.

    The multiple is the median slope between consecutive rows (Theil-Sen), so units and outliers have no effect.
    """
    is_finite = np.isfinite(first_values) & np.isfinite(second_values)
    first = first_values[is_finite]
    second = second_values[is_finite]
    with np.errstate(all="ignore"):  # a slope that overflows or divides by zero is skipped
        slopes = np.diff(second) / np.diff(first)
        slopes = slopes[np.isfinite(slopes)]
        if not len(slopes):
            return None
        slope = np.median(slopes)
        # The difference from a monotonic copy, such as a rounded one, would only refine the bins of the original.
        direction = np.sign(slope)
        if (direction * slopes >= 0).all() and _is_nondecreasing(first, direction * second):  # rarely needs the sort
            return None
        return quantize_column(np.where(is_finite, second_values - slope * first_values, np.nan), numeric=True)


def _build_contrasts(values: np.ndarray, source_rows: np.ndarray, pairs: list[AttributePair]) -> list[Contrast]:
    """Compute the contrast of each of `pairs` that has one, on the `source_rows` of `values` [row, attribute]."""
    contrasts = []
    for first, second in pairs:
        levels = _quantize_difference(values[source_rows, first], values[source_rows, second])
        if levels is not None:
            contrasts.append(Contrast((first, second), levels))
    return contrasts


def _select_best_pairs(
    sample: QuantizedSample, values: np.ndarray, pairs: list[AttributePair], engine: Engine
) -> list[AttributePair]:
    """Return up to `MAX_CONTRASTS` of `pairs`: those whose contrast most outperforms both attributes on a subsample."""
    if len(pairs) <= MAX_CONTRASTS:
        return pairs
    subsample = sample.select_rows(_select_spaced_rows(sample, MAX_SCREENING_ROWS))
    contrasts = _build_contrasts(values, subsample.source_rows, pairs)
    model = AdditiveModel(replace(subsample, contrasts=tuple(contrasts)), engine)
    scores = model.score_attributes(())
    best_member_gains = np.array([scores.gains[list(contrast.attributes)].max() for contrast in contrasts])
    ranking = np.argsort(best_member_gains - scores.contrast_gains, kind="stable")
    return [contrasts[index].attributes for index in ranking[:MAX_CONTRASTS]]


def add_predictive_contrasts(sample: QuantizedSample, values: np.ndarray, engine: Engine) -> QuantizedSample:
    """Return `sample` with the contrasts that add significantly to their own two attributes.

    `values` [row, attribute] are the raw values that `sample` was quantized from.
    """
    pairs = _find_correlated_pairs(sample)
    critical_z_score = compute_critical_z_score(len(pairs))
    predictive_contrasts = []
    for contrast in _build_contrasts(values, sample.source_rows, _select_best_pairs(sample, values, pairs, engine)):
        pair_sample = sample.select_attributes(list(contrast.attributes)).append_numeric_columns([contrast.levels])
        scores = AdditiveModel(pair_sample, engine).score_attributes((0, 1))
        if scores.z_scores[-1] > critical_z_score and scores.gains[-1] > MIN_CONTRAST_GAIN:
            predictive_contrasts.append(contrast)
    return replace(sample, contrasts=tuple(predictive_contrasts))
