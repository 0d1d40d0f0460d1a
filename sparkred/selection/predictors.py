"""Find the attributes of an encoded table that significantly predict its label, without building a result."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sparkred.errors import InputError
from sparkred.phases import track_phase
from sparkred.preprocessing.encoder import EncodedTable
from sparkred.preprocessing.profile import Profile
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.preprocessing.sampling import draw_sample
from sparkred.selection.contrasts import add_predictive_contrasts
from sparkred.selection.duplicates import RECORD_ID_COLUMN
from sparkred.selection.incremental import apply_significant_swaps
from sparkred.selection.neighbor_model import FeatureWeights
from sparkred.selection.quantization import QuantizedSample
from sparkred.selection.scorer import AttributeScorer
from sparkred.selection.search import search_attributes
from sparkred.selection.unconfirmed import select_unconfirmed_attributes

MAX_SAMPLE_ROWS = 32_768
MAX_SAMPLE_VALUES = 1 << 24  # lowers the default sample size on a wide table
MIN_SAMPLE_ROWS = 8192


class DegenerateTargetError(InputError):
    """The labeled rows have fewer than two label values or two groups, so no prediction can be tested."""


def compute_default_sample_size(profile: Profile) -> int:
    """Return the default number of labeled rows to score. A screened table gets more, for its rare values."""
    row_count = max(MIN_SAMPLE_ROWS, MAX_SAMPLE_VALUES // len(profile.attributes))
    return row_count if profile.screened_out_count else min(MAX_SAMPLE_ROWS, row_count)


def create_scorer(
    table: EncodedTable, roles: ColumnRoles, seed: int, sample_size: int | None = None
) -> AttributeScorer:
    """Create a scorer on about `sample_size` labeled rows of `table`, drawn with `seed`.

    Raises:
        DegenerateTargetError: The labeled rows have fewer than two label values, or are all in one group.
    """
    label = table.profile.label
    if not table.label_counts[1:].any():
        raise DegenerateTargetError(
            f"The label {label!r} has no value in any row, so there is nothing to predict. Set --label to another "
            "column."
        )
    sample_size = sample_size or compute_default_sample_size(table.profile)
    extra_columns = [name for name in table.dataset.schema.names if name == RECORD_ID_COLUMN]
    sample = draw_sample(table, roles, sample_size, seed, oversample_small_classes=True, extra_columns=extra_columns)
    if not len(sample.labels) or sample.labels.min() == sample.labels.max():
        value_noun = "value" if sample.is_regression_target else "class"
        weight_qualifier = "" if roles.weight is None else " among the rows whose weight is above 0"
        raise DegenerateTargetError(
            f"The label {label!r} has one {value_noun} only{weight_qualifier}, so there is nothing to predict. "
            "Set --label to another column."
        )
    if not sample.groups.any():
        group_option = "--group" if roles.group else "--id"
        raise DegenerateTargetError(
            f"All labeled rows have the same {roles.group or roles.id!r}, so no group can be held out for validation. "
            f"Set {group_option} to another column."
        )
    quantized_sample = QuantizedSample.from_sample(sample, seed)
    quantized_sample = add_predictive_contrasts(quantized_sample, sample.values, table.engine)
    return AttributeScorer(quantized_sample, table.engine, table.profile.screened_out_count)


@dataclass(frozen=True)
class Predictors:
    """The attributes that jointly predict the label, best first, and the scorer that selected them."""

    scorer: AttributeScorer
    feature_weights: FeatureWeights  # includes the kept attributes, even if they are not significant
    significant_attributes: list[int]
    unconfirmed_attributes: list[int] = field(default_factory=list)  # ranked next, if the labels are too few to test

    @property
    def required_attributes(self) -> list[int]:
        """The attributes that the informed method never prunes: the significant ones, then the unconfirmed ones."""
        return [*self.significant_attributes, *self.unconfirmed_attributes]


@track_phase("predictors")
def find_predictors(
    table: EncodedTable,
    roles: ColumnRoles,
    seed: int,
    kept_attributes: Sequence[int],
    previous_predictors: Sequence[int] | None = None,
    previous_unconfirmed: Sequence[int] = (),
) -> Predictors | None:
    """Run forward selection on `table` from `kept_attributes`. Return None if there is nothing to predict.

    Each of `previous_predictors` stays a predictor unless a significantly better attribute replaces it. Each of
    `previous_unconfirmed` stays unconfirmed until it becomes a predictor, is clearly outranked, or the test has power.
    """
    try:
        scorer = create_scorer(table, roles, seed)
    except DegenerateTargetError:
        return None
    selection = search_attributes(scorer, kept_attributes, None)
    feature_weights = selection.feature_weights
    insignificant_attributes = {entry.attribute for entry in selection.selected if not entry.is_significant}
    if previous_predictors is not None:
        attributes, _ = apply_significant_swaps(scorer, selection, previous_predictors, kept_attributes, None)
        feature_weights = {attribute: feature_weights.get(attribute, 0.0) for attribute in attributes}
        insignificant_attributes -= set(previous_predictors)
    significant_attributes = [attribute for attribute in feature_weights if attribute not in insignificant_attributes]
    unconfirmed_attributes = select_unconfirmed_attributes(
        table, scorer, significant_attributes, kept_attributes, previous_unconfirmed
    )
    return Predictors(scorer, feature_weights, significant_attributes, unconfirmed_attributes)
