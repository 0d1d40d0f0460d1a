"""Remove the values of deleted rows from a state's summary. A vacuum does this whenever it erases rows.

Values are compared with the live rows, not with the deleted ones, which an update or a vacuum may already have dropped.
"""

import pyarrow as pa
from msgspec.structs import replace

from sparkred.api.models import restore_model
from sparkred.engine.base import Engine
from sparkred.induction.erasure import erase_rule_values
from sparkred.induction.prediction import to_rule_values
from sparkred.model.baseline import build_baseline
from sparkred.model.summary import ModelSummary, ReductSummary
from sparkred.preprocessing.value_lookup import find_distinct_values
from sparkred.results.rules import RulesResult
from sparkred.state.metadata.erasure import copy_rounded_ranges, erase_class_checksums, erase_ranges
from sparkred.state.metadata.version import StateVersion


def erase_deleted_values(state: StateVersion, engine: Engine) -> ModelSummary:
    """Return the summary of `state` without the row values that occur in none of its live rows. Radii do not change."""
    stored_model = state.load_model()
    summary = stored_model.summary
    if state.content.row_count == state.manifest.next_row:  # no row was ever deleted or replaced
        return summary
    live_rows = state.stored_rows.live_dataset
    model = restore_model(stored_model)
    baseline = summary.baseline or build_baseline(model.result, model.profile)  # format 1 has no baseline

    label_column = summary.roles.label
    live_classes = pa.nulls(0)
    if label_column is not None and not summary.roles.measured:
        live_classes = find_distinct_values(live_rows, [label_column], engine)[label_column]
    # Rules format the class 1.0 as 1 and the other models do not, so the checksums of both forms are live.
    baseline = erase_class_checksums(baseline, [*live_classes.to_pylist(), *to_rule_values(live_classes)])
    baseline = erase_ranges(baseline, live_rows, engine)
    summary = replace(summary, baseline=baseline)

    if isinstance(summary, ReductSummary):
        return replace(summary, attributes=copy_rounded_ranges(summary, baseline))
    if isinstance(model.result, RulesResult):
        result = erase_rule_values(model.result, live_rows, live_classes, summary.roles.weight, engine)
        return replace(summary, reduct=result.chosen, result=result.to_dict())
    return summary
