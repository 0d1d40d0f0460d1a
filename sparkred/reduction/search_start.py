"""Describe what the search for a reduct started from, and why."""

from sparkred.options.model import ReduceOptions
from sparkred.preprocessing.encoder import EncodedTable
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.selection.power import has_statistical_power
from sparkred.selection.predictors import Predictors


def _explain_absent_predictors(table: EncodedTable, predictors: Predictors | None) -> str:
    """Return a clause that says why `predictors` has no significant attribute of `table`."""
    if not table.profile.labeled_row_count:
        return "No row is labeled"
    if predictors is None:
        return "The labeled rows have only one class or one group"
    if has_statistical_power(predictors.scorer):
        return "No attribute predicts the label better than chance"
    return "The labels are too few to confirm any attribute"


def describe_search_start(
    table: EncodedTable, roles: ColumnRoles, options: ReduceOptions, predictors: Predictors | None, is_update: bool
) -> str:
    """Return the `started_from` field for a search of `table`. It names no column, so a rename does not affect it."""
    sources = []
    if is_update:
        sources.append("the previous reduct")
    if roles.keep:
        sources.append("the attributes in --keep")
    if predictors and predictors.significant_attributes:
        sources.append("the predictors")
    if predictors and predictors.unconfirmed_attributes:
        sources.append("the best-ranked attributes, which the labels are too few to confirm")
    description = f"The search starts from {' and from '.join(sources) or 'the empty set'}."
    if not options.method_spec.keeps_predictors or (predictors and predictors.required_attributes):
        return description
    algorithm_name = "WIDIAR" if is_update else "WIDAR"
    return f"{description} {_explain_absent_predictors(table, predictors)}, so this is {algorithm_name}'s answer."
