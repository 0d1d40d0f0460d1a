"""The public function `load`."""

from typing import Any

from sparkred.api.loading import load_result_fields
from sparkred.engine.factory import use_hadoop_settings
from sparkred.errors import InputError
from sparkred.options.base import PathOrUri
from sparkred.options.commands import InMemoryInput
from sparkred.results.base import CommandResult
from sparkred.results.deserialization import deserialize_evaluation, deserialize_result
from sparkred.results.history import HistoryResult, VacuumResult
from sparkred.results.reduce import DryRunEstimate, ReduceResult
from sparkred.results.reducts import ReductsResult
from sparkred.results.rules import RulesResult
from sparkred.results.select import SelectResult
from sparkred.results.sql import SqlResult
from sparkred.results.tables import ApplyResult, DescribeResult, DiscretizeResult, RegionsResult, ReportResult
from sparkred.results.verify import VerifyResult
from sparkred.results.versions import UpdateResult, VersionResult

# The first of these keys that a result's JSON has determines its class, so a later key may occur in an earlier class.
RESULT_CLASS_BY_KEY: dict[str, type[CommandResult]] = {
    "replayed": UpdateResult,
    "added": VersionResult,
    "versions": HistoryResult,
    "files_removed": VacuumResult,
    "default": RulesResult,
    "selected": SelectResult,
    "reduct": ReduceResult,
    "reducts": ReductsResult,
    "is_reduct": VerifyResult,
    "estimated_seconds": DryRunEstimate,
    "cuts": DiscretizeResult,
    "most_conflicts": RegionsResult,
    "dialect": SqlResult,
    "left_out": DescribeResult,
    "guarded_cells": ApplyResult,
    "bytes_written": ReportResult,
}
UNSAVED_FIELDS: dict[str, Any] = {"table": None, "summary": {}}  # of `RegionsResult` and `HistoryResult`


def load(path: PathOrUri | InMemoryInput) -> Any:
    """Load a result that `--save`, `--json` or `to_json` wrote, or the current result of a state.

    JSON has no dates, so a date among the row values is loaded as a string. A state stores no class names or witnesses
    of a reduct or a selection, and only the steps of its last search.

    Args:
        path: The local path, or the s3:// or hdfs:// URI, of a JSON file or a state. Also accepts the parsed JSON.

    Returns:
        A result of the class that the command returned, such as `ReduceResult` for `reduce` and for its state.

    Raises:
        InputError: `path` does not exist, or is neither a result nor a state.
        CorruptStateError: `path` is a state whose manifest is corrupt.

    Examples:
        >>> import pathlib, sparkred, tempfile
        >>> result = sparkred.reduce({"a": ["p", "q", "p"], "b": ["r", "r", "s"], "y": [1, 0, 0]}, label="y")
        >>> path = pathlib.Path(tempfile.mkdtemp(), "result.json")
        >>> _ = path.write_text(result.to_json())
        >>> sparkred.load(path) == result
        True
    """
    if isinstance(path, CommandResult):
        return path
    with use_hadoop_settings([path], None):
        fields = load_result_fields(path)
    if "scores" in fields:
        return deserialize_evaluation(fields)
    for key, result_class in RESULT_CLASS_BY_KEY.items():
        if key in fields:
            return deserialize_result(result_class, {**fields, **UNSAVED_FIELDS})
    raise InputError("The input is not a result of sparkred. Pass a JSON file that `--save` wrote, or a state.")
