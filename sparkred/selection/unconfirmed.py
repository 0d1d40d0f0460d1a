"""Choose the best-ranked attributes that a reduct keeps while the labels are too few to confirm them."""

import math
from collections.abc import Sequence

import numpy as np

from sparkred.preprocessing.encoder import EncodedTable
from sparkred.selection.power import has_statistical_power
from sparkred.selection.scorer import AttributeScorer

MAX_STARTING_ATTRIBUTES = 4  # predictors and unconfirmed attributes together, if the predictors explain nothing
MIN_MINORITY_ROWS_PER_ATTRIBUTE = 2  # rows outside the largest class; with fewer, the ranking is arbitrary
MIN_TABLE_ROWS = 50  # a smaller table, such as a textbook example, cannot train a model and keeps a minimal reduct
# Added to the z-score of a previously unconfirmed attribute, so that a few new labels rarely change the reduct.
RETENTION_Z_SCORE_MARGIN = 1.0


def _compute_starting_limit(table: EncodedTable, scorer: AttributeScorer, predictor_attributes: Sequence[int]) -> int:
    """Return the number of attributes up to which unconfirmed ones may extend `predictor_attributes`."""
    if table.row_count < MIN_TABLE_ROWS or has_statistical_power(scorer):
        return 0
    if predictor_attributes and table.profile.labeled_row_count == table.row_count:
        return 0  # the labels then guide both the start and every step of the search for a reduct
    unexplained_fraction = min(1, 1 - scorer.additive_model.compute_explained_fraction(predictor_attributes))
    minority_row_count = scorer.sample.row_count - int(np.bincount(scorer.sample.class_ids).max())
    return min(
        math.ceil(MAX_STARTING_ATTRIBUTES * unexplained_fraction), minority_row_count // MIN_MINORITY_ROWS_PER_ATTRIBUTE
    )


def select_unconfirmed_attributes(
    table: EncodedTable,
    scorer: AttributeScorer,
    predictor_attributes: Sequence[int],
    kept_attributes: Sequence[int],
    previous_unconfirmed: Sequence[int],
) -> list[int]:
    """Return the best-ranked attributes besides `predictor_attributes` and `kept_attributes`, if `scorer` lacks power.

    An attribute ranks by the mean of two z-scores: its own, which is the less noisy, and that given the earlier
    attributes, which is low if it only repeats them. Each of `previous_unconfirmed` has an advantage.
    """
    limit = _compute_starting_limit(table, scorer, predictor_attributes)
    score_attributes = scorer.additive_model.score_attributes
    margins = RETENTION_Z_SCORE_MARGIN * scorer.build_mask(previous_unconfirmed)
    selected_attributes = list(predictor_attributes)
    while len(selected_attributes) < limit:
        z_scores = (score_attributes(()).z_scores + score_attributes(selected_attributes).z_scores) / 2 + margins
        candidate_mask = scorer.build_candidate_mask([*kept_attributes, *selected_attributes]) & (z_scores > 0)
        if not candidate_mask.any():
            break
        selected_attributes.append(int(np.where(candidate_mask, z_scores, -np.inf).argmax()))
    return selected_attributes[len(predictor_attributes) :]
