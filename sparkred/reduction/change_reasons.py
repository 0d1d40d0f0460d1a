"""Explain why an update added or removed each attribute of a reduct, with example pairs of rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparkred.options.base import IdColumns
from sparkred.options.model import ReduceOptions
from sparkred.pairs.blocks import LABELED_PAIRS, PAIR_TYPES
from sparkred.pairs.counter import ExactPairCounter
from sparkred.pairs.projection import create_pair_counter
from sparkred.preprocessing.change_set import ChangeSet
from sparkred.preprocessing.encoder import EncodedTable
from sparkred.reduction.pair_coverage import ExactPairCoverage
from sparkred.reduction.search import ReductSearchResult
from sparkred.results.formatting import format_names
from sparkred.results.reduce import ReduceResult
from sparkred.results.versions import AttributeChange, diff_attributes

MAX_EXAMPLE_PAIRS = 3


class _BatchWitnessFinder:
    """Finds witnesses that include one of `batch_rows`, which are either the added or the removed rows of a batch.

    The witnesses that `search_counter`, a counter of the same rows, already has need no scan.
    """

    def __init__(
        self,
        batch_rows: EncodedTable,
        retained_rows: EncodedTable,
        id_column: IdColumns | None,
        options: ReduceOptions,
        search_counter: ExactPairCounter | None = None,
    ) -> None:
        self._table = retained_rows.concat_with(batch_rows)
        self._retained_row_count = retained_rows.row_count
        self._search_counter = search_counter
        self._id_column = id_column
        pair_types = PAIR_TYPES if options.method_spec.pair_types else (LABELED_PAIRS,)
        self._counter = create_pair_counter(batch_rows, retained_rows, pair_types)

    def find_witness_ids(self, attribute_name: str, reduct: Sequence[str]) -> list[list[Any]]:
        """Return the ids of a few pairs of rows that `attribute_name` discerns, and no other attribute of `reduct`."""
        attribute_names = self._table.profile.attribute_names
        reduct_indices = [attribute_names.index(name) for name in reduct]
        pairs = self._find_witnesses(attribute_names.index(attribute_name), reduct_indices)
        ids = self._table.read_row_identifiers(self._id_column, pairs[:MAX_EXAMPLE_PAIRS].ravel().tolist())
        return [ids[start : start + 2] for start in range(0, len(ids), 2)]

    def _find_witnesses(self, attribute: int, reduct: Sequence[int]) -> np.ndarray:
        if self._search_counter:
            known_pairs = self._search_counter.find_witnesses(attribute, reduct, allow_scan=False)
            batch_pairs = known_pairs[known_pairs.max(axis=1) >= self._retained_row_count]
            if len(batch_pairs):
                return np.unique(batch_pairs, axis=0)
        return self._counter.find_witnesses(attribute, reduct)


def _explain_addition(name: str, result: ReduceResult, added_row_finder: _BatchWitnessFinder) -> AttributeChange:
    """Explain why the attribute `name` has entered the reduct of `result`."""
    if name in result.predictors:
        return AttributeChange(name, "added", "it now clearly predicts the label", [])
    if name in result.unconfirmed:
        return AttributeChange(name, "added", "it now ranks high, but the labels are too few to confirm it", [])
    if pairs := added_row_finder.find_witness_ids(name, result.reduct):
        return AttributeChange(name, "added", "only it discerns a new or changed row from another row", pairs)
    pairs = [result.witnesses[name].rows] if name in result.witnesses else []
    return AttributeChange(name, "added", "the other attributes are not sufficient for the stored rows", pairs)


def explain_update(
    previous_result: ReduceResult,
    search_result: ReductSearchResult,
    change: ChangeSet[EncodedTable],
    options: ReduceOptions,
) -> list[AttributeChange]:
    """Explain each difference between the reducts of `previous_result` and `search_result` by `change`."""
    result = search_result.result
    criterion = search_result.criterion
    search_counter = criterion.counter if isinstance(criterion, ExactPairCoverage) else None
    added_names, removed_names = diff_attributes(previous_result.reduct, result.reduct)
    added_row_finder = _BatchWitnessFinder(change.added, change.retained, result.id, options, search_counter)
    removed_row_finder = _BatchWitnessFinder(change.removed, change.retained, result.id, options)
    unretired_reduct = [name for name in previous_result.reduct if name in change.retained.profile.attribute_names]

    def explain_removal(name: str) -> AttributeChange:
        if name not in unretired_reduct:
            return AttributeChange(name, "removed", "it is no longer an attribute", [])
        if name in previous_result.predictors:
            return AttributeChange(name, "removed", "it no longer counts as a predictor", [])
        if name in previous_result.unconfirmed:
            return AttributeChange(name, "removed", "it was unconfirmed, and the current labels do not support it", [])
        if pairs := removed_row_finder.find_witness_ids(name, unretired_reduct):
            return AttributeChange(name, "removed", "rows that only it discerned were deleted or changed", pairs)
        if added_names:
            return AttributeChange(name, "removed", f"it is redundant after adding {format_names(added_names)}", [])
        return AttributeChange(name, "removed", "the other attributes are now sufficient without it", [])

    additions = [_explain_addition(name, result, added_row_finder) for name in added_names]
    removals = [explain_removal(name) for name in removed_names]
    return additions + removals


def explain_refit(previous_reduct: Sequence[str], result: ReduceResult) -> list[AttributeChange]:
    """List the differences between `previous_reduct` and the reduct that a refit found in `result`."""
    witness_pairs = {name: [witness.rows] for name, witness in result.witnesses.items()}
    added_names, removed_names = diff_attributes(previous_reduct, result.reduct)
    additions = [
        AttributeChange(name, "added", "the refit selected it", witness_pairs.get(name, [])) for name in added_names
    ]
    removals = [AttributeChange(name, "removed", "the refit did not select it", []) for name in removed_names]
    return additions + removals
