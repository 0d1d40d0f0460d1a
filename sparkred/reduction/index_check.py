"""Verify from a state's index that a reduct is still valid after a small batch, without scanning the table.

This is step 0 of WIDIAR. It applies to the methods that only preserve pairs, at coverage 1.
"""

from dataclasses import replace

import numpy as np

from sparkred.engine.base import Engine
from sparkred.io.dataset import Dataset, collect_table
from sparkred.io.types import is_numeric_or_temporal
from sparkred.model.change_ratio import ChangeRatio
from sparkred.model.row_index import RowIndex
from sparkred.options.methods import PAIR_TYPE_NAMES
from sparkred.pairs.blocks import LABELED_PAIRS, PAIR_TYPES, count_pairs_by_type
from sparkred.pairs.counter import PairCounter
from sparkred.preprocessing.change_set import MAX_CATEGORICAL_NUMBER_COUNT, ChangeSet, refresh_profile
from sparkred.preprocessing.encoder import encode_dataset
from sparkred.preprocessing.profile import Profile
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.reduction.pair_states import PairStates, WitnessPair, clip_estimated_counts, get_row_id_column
from sparkred.results.reduce import PAIR_COUNT_FIELDS, PairCoverageInfo, ReduceResult


def _count_undiscerned_pairs(batch: Dataset, candidate_rows: Dataset, profile: Profile, engine: Engine) -> np.ndarray:
    """Count by type the pairs within `batch`, or between it and `candidate_rows`, that `profile` does not discern."""
    if not batch.row_count:
        return np.zeros(len(PAIR_TYPES), np.int64)
    batch = batch.cache_columns(engine, profile.column_names)
    candidate_rows = candidate_rows.cache_columns(engine, profile.column_names)
    no_rows = replace(batch, partitions=[])
    profile, _ = refresh_profile(profile, batch.concat_with(candidate_rows), no_rows, engine)
    counter = PairCounter(encode_dataset(batch, profile, engine), encode_dataset(candidate_rows, profile, engine))
    return counter.count_undiscerned(counter.attributes)


def _may_become_numeric(
    added_rows: Dataset, row_index: RowIndex, profile: Profile, roles: ColumnRoles, engine: Engine
) -> bool:
    """Return whether `added_rows` may give a third value to a column of numbers that was inferred as categorical."""
    column_names = [
        attribute.name
        for attribute in profile.attributes
        if not attribute.numeric
        and attribute.name not in roles.forced
        and is_numeric_or_temporal(added_rows.schema.field(attribute.name).type)
    ]
    categories = row_index.scan_categories(column_names, engine)
    return any(len(values) > MAX_CATEGORICAL_NUMBER_COUNT for values in categories.values())


def _find_retained_witnesses(pair_states: PairStates, removed_rows: Dataset) -> list[WitnessPair]:
    """Return the witnesses in `pair_states` that include none of `removed_rows`."""
    removed_row_ids = set(collect_table(removed_rows, [get_row_id_column(removed_rows)]).column(0).to_pylist())
    return [witness for witness in pair_states.read_witnesses() if removed_row_ids.isdisjoint(witness.row_ids)]


def _update_undiscerned_counts(
    undiscerned_counts: np.ndarray,
    change: ChangeSet[Dataset],
    row_index: RowIndex,
    reduct: list[str],
    profile: Profile,
    engine: Engine,
) -> np.ndarray | None:
    """Adjust the `undiscerned_counts` of `reduct` by the pairs that `change` adds and removes.

    Return None if `reduct` misses a new pair that another attribute of `profile` discerns.
    """
    reduct_attributes = [attribute for attribute in profile.attributes if attribute.name in reduct]
    reduct_profile = replace(profile, attributes=reduct_attributes)

    candidate_rows = row_index.find_candidate_rows(change.added, reduct_attributes, profile.label, engine)
    added_counts = _count_undiscerned_pairs(change.added, candidate_rows, reduct_profile, engine)
    if added_counts.any():
        indiscernible_counts = _count_undiscerned_pairs(change.added, candidate_rows, profile, engine)
        if (added_counts != indiscernible_counts).any():
            return None
    if not undiscerned_counts.any():  # there is nothing to subtract from, so the removed rows need not be read
        return np.asarray(undiscerned_counts + added_counts)

    removed_rows = change.removed.cache_columns(engine, reduct_profile.column_names)
    candidate_rows = row_index.find_candidate_rows(removed_rows, reduct_attributes, profile.label, engine)
    removed_counts = _count_undiscerned_pairs(removed_rows, candidate_rows, reduct_profile, engine)
    return np.asarray(undiscerned_counts - removed_counts + added_counts)


def verify_from_index(
    change: ChangeSet[Dataset],
    row_index: RowIndex,
    change_ratio: ChangeRatio,
    previous_result: ReduceResult,
    pair_states: PairStates,
    profile: Profile,
    roles: ColumnRoles,
    engine: Engine,
) -> tuple[ReduceResult, PairStates] | None:
    """Check with `row_index` that the reduct of `previous_result` is still a reduct after `change`.

    That holds if it discerns every new discernible pair, and each of its attributes is required or keeps one of its
    witnesses in `pair_states`.

    Returns:
        The result and the pair states after the batch, or None if the reduct could not be verified this way.
    """
    reduct = previous_result.reduct
    witnesses = _find_retained_witnesses(pair_states, change.removed)
    stored_pair_counts = pair_states.read_pair_counts()
    if not stored_pair_counts:  # the pair states were corrupt, and must be recomputed
        return None
    required_attributes = {*roles.keep, *previous_result.predictors, *previous_result.unconfirmed}
    necessary_attributes = required_attributes | {witness.attribute for witness in witnesses}
    if not previous_result.pairs or not necessary_attributes.issuperset(reduct):
        return None
    has_estimated_counts = previous_result.has_estimated_counts
    if has_estimated_counts and not witnesses:  # only a witness would show that a discernible pair remains
        return None
    if _may_become_numeric(change.added, row_index, profile, roles, engine):
        return None

    ((_, previous_counts),) = stored_pair_counts  # at coverage 1, only the counts of the reduct are stored
    undiscerned_counts = _update_undiscerned_counts(previous_counts, change, row_index, reduct, profile, engine)
    if undiscerned_counts is None:
        return None
    total_counts = count_pairs_by_type(change_ratio.label_counts, None)
    if has_estimated_counts:
        undiscerned_counts = clip_estimated_counts(undiscerned_counts, total_counts)
    discernible_counts = (total_counts - undiscerned_counts).tolist()
    if not sum(discernible_counts):
        return None

    coverage_infos = {
        type_name: PairCoverageInfo(pair_count, 0, 1.0 if pair_count else None)
        for type_name, pair_count in zip(PAIR_TYPE_NAMES, discernible_counts, strict=True)
    }
    result = replace(
        change_ratio.rescale_result(previous_result),
        steps=[],
        pruned=[],
        tradeoff=[],
        search="guided" if has_estimated_counts else "exact",
        estimated=[*(PAIR_COUNT_FIELDS if has_estimated_counts else ()), "attributes", "suspects", "dropped"],
        pairs=sum(discernible_counts),
        kinds=coverage_infos,
        conflicting_pairs=int(undiscerned_counts[LABELED_PAIRS]),
    )
    return result, PairStates.from_witnesses_and_counts(witnesses, [(reduct, undiscerned_counts)], engine)
