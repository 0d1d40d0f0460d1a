"""Read the scikit-learn estimators that release 0.2.0 pickled, which refer to classes that no longer exist.

The unpickler replaces each of those classes. The estimator's `__setstate__` then calls `upgrade_estimator_state`, which
converts the unpickled objects to pickle format 1 (see `pickle_format`).
"""

import os
from typing import Any, BinaryIO

import pyarrow as pa

from sparkred.results.base import Timings
from sparkred.results.columns import AttributeInfo, DropReason
from sparkred.results.deserialization import deserialize_fit_result
from sparkred.results.reduce import PairCoverageInfo, ReduceStep, WitnessInfo
from sparkred.results.rules import DecisionRule, RuleCondition
from sparkred.results.select import AttributeSwap
from sparkred.sklearn.pickle_format import (
    FORMAT_KEY,
    PARTIAL_FIT_KEY,
    RESULT_KEY,
    encode_labels,
    encode_partitions,
    encode_record,
    encode_table,
)


class LegacyObject:
    """An instance of an internal class of release 0.2.0. It has the pickled attributes, and no methods."""


# The fields of a result record are JSON keys and have not changed, so the current class can replace the old one.
RENAMED_RECORD_CLASSES: dict[str, type] = {
    "sparkred.results.columns.AttributeFacts": AttributeInfo,
    "sparkred.results.columns.Dropped": DropReason,
    "sparkred.results.records.Seconds": Timings,
    "sparkred.results.reduce.KindFacts": PairCoverageInfo,
    "sparkred.results.reduce.StepFacts": ReduceStep,
    "sparkred.results.reduce.WitnessFacts": WitnessInfo,
    "sparkred.results.rules.Condition": RuleCondition,
    "sparkred.results.rules.Rule": DecisionRule,
    "sparkred.results.select.Swap": AttributeSwap,
}
LEGACY_INTERNAL_CLASSES = {
    "sparkred.api.adapters.TrainingRows",
    "sparkred.errors.Problems",
    "sparkred.io.source.HeldPiece",
    "sparkred.io.source.Source",
    "sparkred.options.search.ReduceOptions",
    "sparkred.options.search.SelectOptions",
    "sparkred.reduction.evidence.Evidence",
    "sparkred.reduction.model.ReductModel",
    "sparkred.selection.model.SelectionModel",
    "sparkred.sklearn._Learnt",
    "sparkred.table.profile.Attribute",
    "sparkred.table.profile.Profile",
    "sparkred.table.roles.Roles",
}
LEGACY_PARTIAL_FIT_KEY = "_learnt"


def migrate_pickle(file: str | os.PathLike[str] | BinaryIO) -> Any:
    """Load a pickle that contains estimators of release 0.2.0, which `pickle.load` and `joblib.load` cannot read.

    Save the returned object again. The new pickle contains only versioned data, and loads without this function. As
    with `pickle.load`, a file can run arbitrary code, so load only files that you trust.

    Args:
        file: A path, or a file object in binary mode, written by `pickle.dump` or `joblib.dump`. A joblib file may be
            compressed. The estimators may be nested in other objects, such as a `Pipeline`. A pickle in the current
            format is also accepted.

    Returns:
        The unpickled object. Its estimators transform, predict and continue with `partial_fit` as before.

    Raises:
        OSError: If `file` cannot be read.
    """
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as stream:
            return _load_legacy_pickle(stream)
    return _load_legacy_pickle(file)


def _load_legacy_pickle(file: BinaryIO) -> Any:
    """Unpickle `file`, which `pickle` or `joblib` wrote, with replacements for the classes of release 0.2.0."""
    # `joblib.load` has no hook for `find_class`, so this needs joblib's internals. They are imported here, so that a
    # change in joblib can break only this function. Its unpickler also reads plain pickles.
    from joblib.numpy_pickle import NumpyUnpickler
    from joblib.numpy_pickle_utils import _validate_fileobject_and_memmap as open_decompressed

    class LegacyUnpickler(NumpyUnpickler):
        def find_class(self, module: str, name: str) -> Any:
            class_path = f"{module}.{name}"
            if class_path in LEGACY_INTERNAL_CLASSES:
                return LegacyObject
            return RENAMED_RECORD_CLASSES.get(class_path) or super().find_class(module, name)

    with open_decompressed(file, filename="") as (stream, _):
        return LegacyUnpickler("", stream, ensure_native_byte_order=True).load()


def upgrade_estimator_state(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the pickled `state` of an estimator of release 0.2.0 to format 1. A versioned state is unchanged."""
    if FORMAT_KEY in state:
        return state
    state = state | {FORMAT_KEY: 1}
    if RESULT_KEY in state:
        state[RESULT_KEY] = encode_record(state[RESULT_KEY])
    if LEGACY_PARTIAL_FIT_KEY in state:
        legacy_state = state.pop(LEGACY_PARTIAL_FIT_KEY)
        state[PARTIAL_FIT_KEY] = None if legacy_state is None else _upgrade_partial_fit_state(legacy_state)
    return state


def _upgrade_partial_fit_state(legacy_state: Any) -> dict[str, Any]:
    """Convert `legacy_state`, an instance of release 0.2.0's `_Learnt`, to format 1."""
    options, missing_label = legacy_state.settings
    is_reduct = hasattr(legacy_state.model, "evidence")
    legacy_datasets = legacy_state.model.evidence.tables if is_reduct else {}
    return {
        "summary": _build_summary(legacy_state.model, is_reduct),
        "pair_states": {
            name: encode_partitions(dataset.schema, [partition.table for partition in dataset.pieces])
            for name, dataset in legacy_datasets.items()
        },
        "can_update": legacy_state.can_update,
        "rows": encode_table(pa.table(legacy_state.rows.columns)),
        "declared_types": legacy_state.rows.declared,
        "roles": _build_stored_roles(legacy_state.roles),
        "is_regression_target": legacy_state.roles.measured,
        "labels": encode_labels(legacy_state.labels),
        "options": vars(options),
        "missing_label": missing_label,
    }


def _build_summary(legacy_model: Any, is_reduct: bool) -> dict[str, Any]:
    """Build the summary that a manifest would store for `legacy_model`, which is a reduct or a selection."""
    result = deserialize_fit_result(encode_record(legacy_model.result))
    summary = {
        "task": "reduce" if is_reduct else "select",
        "reduct": result.chosen,
        "roles": _build_stored_roles(legacy_model.roles),
        "options": vars(legacy_model.options),
        "result": result.to_stored_dict(),
        "turnover": legacy_model.turnover,
    }
    if is_reduct:
        profile = legacy_model.profile
        summary["attributes"] = [vars(attribute) for attribute in profile.attributes]
        summary["delta"] = profile.delta
        summary["left_out"] = profile.left_out
        summary["is_estimate"] = legacy_model.result.is_estimate
    return dict(encode_record(summary))


def _build_stored_roles(legacy_roles: Any) -> dict[str, Any]:
    """Convert `legacy_roles` to the fields of `StoredRoles`."""
    fields = vars(legacy_roles) | {"named": sorted(legacy_roles.named), "measured": bool(legacy_roles.measured)}
    del fields["is_stored"]
    return dict(encode_record(fields))
