"""Determine by tests, independent of row order, why each unselected attribute can be dropped."""

from collections.abc import Mapping, Sequence

import numpy as np

from sparkred.preprocessing.encoder import EncodedTable
from sparkred.preprocessing.profile import Profile
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.preprocessing.sampling import RowSample
from sparkred.results.columns import (
    DROP_KIND_CONSTANT,
    DROP_KIND_COPY,
    DROP_KIND_NO_SIGNAL,
    DROP_KIND_OUTRANKED,
    DROP_KIND_REDUNDANT,
    DROP_KIND_TOO_FEW_LABELS,
    DropReason,
)
from sparkred.selection.additive_model import AdditiveModel
from sparkred.selection.association import Association, ContingencyCheck, classify_association, count_sample_contingency
from sparkred.selection.dependencies import Dependency, FunctionCheck, find_sample_dependencies
from sparkred.selection.power import has_statistical_power
from sparkred.selection.predictors import Predictors
from sparkred.selection.scorer import CRITICAL_Z_SCORE, AttributeScorer
from sparkred.selection.verification import TableCheck, run_checks

# Predictors subsume an attribute only if they reduce its gain to less than this fraction of its gain alone.
MAX_REMAINING_GAIN_FRACTION = 0.25
MAX_SUBSUMING_PREDICTORS = 2
# An attribute this similar to a predictor could partly replace it, even if neither is significant on its own.
MIN_SUBSTITUTE_SIMILARITY = 0.3
# Below this fraction, labeling the other rows often reveals a weak effect that the test could not find.
MIN_LABELED_FRACTION = 0.25
MAX_USEFUL_LABEL_COUNT = 400_000  # an effect that only more labels would reveal is negligible

REASON_OUTRANKED = DropReason(DROP_KIND_OUTRANKED, "adds to the prediction, but too little to be selected")
REASON_UNKNOWN_SIGNAL = DropReason(DROP_KIND_TOO_FEW_LABELS, "too few labels to tell whether it predicts the label")
REASON_UNKNOWN_GAIN = DropReason(
    DROP_KIND_TOO_FEW_LABELS, "predicts the label; too few labels to tell whether it adds to the selected columns"
)
REASON_BY_ASSOCIATION = {
    Association.PRESENT: DropReason(DROP_KIND_OUTRANKED, "related to the label, but adds too little to be selected"),
    Association.ABSENT: DropReason(DROP_KIND_NO_SIGNAL, "no signal: it predicts no better than chance"),
    Association.INCONCLUSIVE: DropReason(
        DROP_KIND_TOO_FEW_LABELS, "too few labels to tell whether its weak relation to the label is chance"
    ),
    Association.UNTESTABLE: DropReason(
        DROP_KIND_TOO_FEW_LABELS, "too few labels to tell: nearly all labeled rows have the same value"
    ),
}


def find_drop_reasons(
    table: EncodedTable,
    roles: ColumnRoles,
    sample: RowSample,
    selected_attributes: Sequence[int],
    predictors: Predictors | None,
) -> dict[int, DropReason]:
    """Return a reason for each attribute of `table`, outside `selected_attributes`, to which a tested reason applies.

    Dependencies are found in `sample`, and prediction is tested only if there are `predictors`. A dependency or an
    absence of signal that was found on a part of the rows is verified on all of them, in one job.
    """
    if not len(sample.labels):
        return {}
    profile = table.profile
    attributes = sorted(set(range(len(profile.attributes))) - set(selected_attributes))
    constant_reasons = _find_constant_attributes(profile, sample, attributes)
    attributes = [attribute for attribute in attributes if attribute not in constant_reasons]
    if not attributes:
        return constant_reasons
    is_whole_table = len(sample.values) == table.row_count
    dependencies = find_sample_dependencies(sample, selected_attributes, attributes, is_whole_table)

    reasons: dict[int, DropReason] = {}
    contingency_tables: dict[int, np.ndarray] = {}
    unverified_attributes = []
    if predictors:
        reasons = _find_predictive_reasons(predictors, attributes, table)
        unverified_attributes = [attribute for attribute in attributes if attribute not in reasons]
        scored_sample = predictors.scorer.sample
        if scored_sample.row_count == table.label_counts[1:].sum():
            contingency_tables = {
                attribute: count_sample_contingency(scored_sample, attribute) for attribute in unverified_attributes
            }
            unverified_attributes = []

    unverified_dependencies = [] if is_whole_table else dependencies
    refuted_dependencies, verified_tables = _verify_claims(
        table, roles, sample, unverified_dependencies, unverified_attributes
    )
    reasons |= _describe_associations(contingency_tables | verified_tables, table, sample)
    for dependency in reversed(dependencies):  # a copy takes precedence
        if dependency not in refuted_dependencies:
            reasons[dependency.target] = _describe_dependency(dependency, profile)
    return constant_reasons | reasons


def _verify_claims(
    table: EncodedTable,
    roles: ColumnRoles,
    sample: RowSample,
    dependencies: Sequence[Dependency],
    attributes: Sequence[int],
) -> tuple[set[Dependency], dict[int, np.ndarray]]:
    """Return the `dependencies` that all rows of `table` refute, and the contingency table of each of `attributes`."""
    attribute_pairs = sorted({pair for dependency in dependencies for pair in dependency.attribute_pairs})
    checks: list[TableCheck] = [FunctionCheck.from_attributes(pair, table.profile, sample) for pair in attribute_pairs]
    if attributes:
        contingency_check = ContingencyCheck.from_attributes(attributes, table.profile, sample, roles.weight)
        checks.append(contingency_check)
    records = run_checks(checks, table.dataset, table.engine)

    records_by_pair = dict(zip(attribute_pairs, records, strict=False))
    refuted_dependencies = {
        dependency for dependency in dependencies if not dependency.is_satisfied_by(records_by_pair)
    }
    contingency_tables = contingency_check.split_by_attribute(records[-1][0]) if attributes else []
    return refuted_dependencies, dict(zip(attributes, contingency_tables, strict=True))


def _describe_dependency(dependency: Dependency, profile: Profile) -> DropReason:
    source_name = profile.attributes[dependency.source].name
    if dependency.is_copy:
        return DropReason(DROP_KIND_COPY, f"a copy of {source_name}", [source_name])
    return DropReason(DROP_KIND_REDUNDANT, f"determined by {source_name}", [source_name])


def _describe_associations(
    contingency_tables: Mapping[int, np.ndarray], table: EncodedTable, sample: RowSample
) -> dict[int, DropReason]:
    """Return the reason that follows from each attribute's entry in `contingency_tables`."""
    profile = table.profile
    labeled_fraction = _compute_labeled_fraction(table)
    has_groups = sample.groups.max() + 1 < len(sample.groups)
    column_count = len(profile.attributes) + profile.screened_out_count
    reasons = {}
    for attribute, counts in contingency_tables.items():
        is_numeric = profile.attributes[attribute].numeric
        association = classify_association(
            counts, is_numeric, profile.is_regression_target, column_count, labeled_fraction
        )
        if has_groups and association is Association.PRESENT:  # the tests assume independent rows
            association = Association.INCONCLUSIVE
        if profile.screened_out_count and association is Association.ABSENT:  # it survived for its score
            association = Association.INCONCLUSIVE
        reasons[attribute] = REASON_BY_ASSOCIATION[association]
    return reasons


def _find_constant_attributes(profile: Profile, sample: RowSample, attributes: Sequence[int]) -> dict[int, DropReason]:
    """Return a reason for each of `attributes` that has at most one value according to `profile` and `sample`."""
    reasons = {}
    for index in attributes:
        attribute = profile.attributes[index]
        category_count = len(profile.categories.get(attribute.name, ()))
        has_several_values = category_count > 1 if category_count else attribute.low < attribute.high
        if has_several_values:
            continue
        values = sample.values[:, index]
        if np.fmin.reduce(values) < np.fmax.reduce(values):  # `low` and `high` omit infinities and later batches
            continue
        if not category_count and not attribute.numeric:
            reason = "empty"
        elif profile.missing_counts[attribute.name]:
            reason = "constant, apart from missing values"
        else:
            reason = "constant"
        reasons[index] = DropReason(DROP_KIND_CONSTANT, reason)
    return reasons


def _compute_labeled_fraction(table: EncodedTable) -> float:
    """Return the labeled fraction of the rows of `table`, or of `MAX_USEFUL_LABEL_COUNT` rows if it has more."""
    return min(1.0, int(table.label_counts[1:].sum()) / min(table.row_count, MAX_USEFUL_LABEL_COUNT))


def _find_predictive_reasons(
    predictors: Predictors, attributes: Sequence[int], table: EncodedTable
) -> dict[int, DropReason]:
    """Return a reason for each of `attributes`, except those for which the scorer of `predictors` finds no signal."""
    scorer = predictors.scorer
    adds_gain = scorer.score_candidates(predictors.feature_weights).significant_mask
    predicts_alone = scorer.marginally_significant_mask
    reasons = {attribute: REASON_OUTRANKED for attribute in attributes if adds_gain[attribute]}
    attributes = [attribute for attribute in attributes if not adds_gain[attribute]]
    if _compute_labeled_fraction(table) < MIN_LABELED_FRACTION or not has_statistical_power(scorer):
        return reasons | {
            attribute: REASON_UNKNOWN_GAIN if predicts_alone[attribute] else REASON_UNKNOWN_SIGNAL
            for attribute in attributes
        }

    names = table.profile.attribute_names
    predictor_attributes = list(predictors.feature_weights)
    similarities = np.array([scorer.sample.compute_similarity(predictor) for predictor in predictor_attributes])
    redundant_attributes = [attribute for attribute in attributes if predicts_alone[attribute]]
    subsuming_predictors = _find_subsuming_predictors(scorer, predictor_attributes, similarities, redundant_attributes)
    for attribute in attributes:
        if predicts_alone[attribute]:
            predictor_names = [names[predictor] for predictor in subsuming_predictors.get(attribute, ())]
            description = " and ".join(predictor_names) or "the predictors together"
        elif predictor_attributes and (similarity := similarities[:, attribute].max()) >= MIN_SUBSTITUTE_SIMILARITY:
            predictor_names = [names[predictor_attributes[similarities[:, attribute].argmax()]]]
            description = f"{predictor_names[0]} (similarity {similarity:.2f} in a sample of labeled rows)"
        else:
            continue
        message = f"adds nothing to the prediction beside {description}"
        reasons[attribute] = DropReason(DROP_KIND_REDUNDANT, message, predictor_names)
    return reasons


def _find_subsuming_predictors(
    scorer: AttributeScorer, predictors: list[int], similarities: np.ndarray, redundant_attributes: list[int]
) -> dict[int, tuple[int, ...]]:
    """Map each of `redundant_attributes` to the one or two most similar `predictors`, if those make it redundant.

    `similarities` is [index in `predictors`, attribute].
    """
    if not predictors or not redundant_attributes:
        return {}
    sample = scorer.sample
    marginal_gains = scorer.additive_model.score_attributes(()).gains
    similarity_order = np.argsort(-similarities, axis=0, kind="stable")  # [rank, attribute]: indices into `predictors`
    subsuming_predictors: dict[int, tuple[int, ...]] = {}
    for size in range(1, min(MAX_SUBSUMING_PREDICTORS, len(predictors)) + 1):
        # Attributes with the same most similar predictors are tested in one model.
        attributes_by_subset: dict[tuple[int, ...], list[int]] = {}
        for attribute in redundant_attributes:
            if attribute not in subsuming_predictors:
                subset = tuple(sorted(predictors[index] for index in similarity_order[:size, attribute]))
                attributes_by_subset.setdefault(subset, []).append(attribute)
        for subset, attributes in attributes_by_subset.items():
            model = AdditiveModel(sample.select_attributes([*subset, *attributes]), scorer.engine)
            scores = model.score_attributes(range(size))
            is_insignificant = scores.z_scores[size:] <= CRITICAL_Z_SCORE
            has_low_gain = scores.gains[size:] < MAX_REMAINING_GAIN_FRACTION * marginal_gains[attributes]
            subsumed_attributes = np.array(attributes)[is_insignificant & has_low_gain].tolist()
            subsuming_predictors |= dict.fromkeys(subsumed_attributes, subset)
    return subsuming_predictors
