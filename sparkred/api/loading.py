"""Load the output of an earlier command: a result from an object, a JSON file or a state, or a state's rows."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from sparkred.errors import InputError
from sparkred.io.dataset import Dataset
from sparkred.io.files import reject_inaccessible_input
from sparkred.io.schema_merge import FileDataset
from sparkred.options.base import PathOrUri
from sparkred.options.commands import ApplyCommand, Command
from sparkred.options.read import ReadOptions
from sparkred.results.base import CommandResult
from sparkred.results.columns import PASSTHROUGH_REASON
from sparkred.results.deserialization import deserialize_result
from sparkred.results.rules import RulesResult
from sparkred.state.metadata.transaction import open_latest_version
from sparkred.state.metadata.version import StateVersion
from sparkred.storage.uri import Location


def is_directory(argument: Any) -> bool:
    """Return whether `argument` is the path or URI of a directory, which callers then open as a state."""
    if not isinstance(argument, str | os.PathLike):
        return False
    location = Location.from_uri(argument)
    with reject_inaccessible_input(location.name):
        file_info = location.storage.get_file_info(location.path)
    return file_info is not None and file_info.is_directory


def build_command_from_states[C: Command](
    command_class: type[C], arguments: dict[str, Any], state_parameters: Sequence[str]
) -> C:
    """Build a `command_class` from `arguments`, with each of `state_parameters` replaced by that state's live rows.

    If `data` is a state, it also supplies the column roles, and the result of `apply`, that the caller omitted.
    """
    states = {name: open_latest_version(arguments[name]) for name in state_parameters}
    arguments = arguments | {name: _open_state_dataset(state, arguments[name]) for name, state in states.items()}
    if "data" not in states:
        return command_class.from_arguments(**arguments)
    summary = states["data"].load_model().summary
    roles = summary.roles
    omitted_names = {name for name in command_class.get_field_names() if arguments.get(name) is None}
    stored_columns = {
        "label": None if arguments.get("unlabelled") else roles.label,
        "id": roles.id,
        "group": roles.group,
        "weight": roles.weight,
    }
    explicit_columns = [arguments.get(role) for role in stored_columns]
    inherited_columns = {
        role: column
        for role, column in stored_columns.items()
        if role in omitted_names and column is not None and column not in explicit_columns
    }
    defaults = {
        "label": inherited_columns.get("label"),
        "result": summary.result if issubclass(command_class, ApplyCommand) else None,
        "unlabelled": "label" in omitted_names and roles.label is None,
        "numeric": [roles.label] if roles.measured and "label" in inherited_columns else None,
    }
    arguments |= {name: value for name, value in defaults.items() if name in omitted_names}
    return command_class.from_arguments(**arguments, inherited=inherited_columns)


def _open_state_dataset(state: StateVersion, state_uri: PathOrUri) -> Dataset:
    """Return the live rows of `state` as an input table, with the column types and units that the state declares."""
    state_schema = state.content.shape
    live_dataset = state.stored_rows.live_dataset
    roles = state.load_model().summary.roles
    dataset = replace(
        live_dataset,
        schema=pa.schema(state_schema.types),
        declared_types=state_schema.declared | roles.forced,
        excluded_columns=dict.fromkeys(roles.carried, PASSTHROUGH_REASON),
        units=state_schema.units,
    )
    return FileDataset(**vars(dataset), locations=[Location.from_uri(state_uri)])


def load_result_fields(result: Any) -> Mapping[str, Any]:
    """Return the JSON fields of `result`: a result object, a dict, or the path of a JSON file or of a state.

    Any other object has no fields.
    """
    if is_directory(result):
        state = open_latest_version(result)
        stored_fields = state.load_model().summary.result
        return dict(stored_fields, read_options=state.content.shape.read_options, version=state.version)
    if isinstance(result, CommandResult):
        return result.to_dict()
    fields = _read_json_file(result) if isinstance(result, str | os.PathLike) else result
    return fields if isinstance(fields, Mapping) else {}


def _read_json_file(path: PathOrUri) -> Any:
    location = Location.from_uri(path)
    try:
        return json.loads(location.storage.read_file(location.path).to_pybytes())
    except (FileNotFoundError, PermissionError, ValueError) as error:
        raise InputError(
            f"Cannot read the result {location.name}: {error}. Pass the JSON file of a saved result, or a state."
        ) from error


def inherit_read_options(stored_options: Mapping[str, Any], command: Command) -> ReadOptions:
    """Return the `stored_options` of a result, overridden by the non-default read options of `command`.

    New data most likely follows the conventions of the result's table. Only its file format is detected again.
    """
    overrides = command.extract_options(ReadOptions).get_non_default_values()
    return ReadOptions.from_stored({**stored_options, "format": None}, overrides)


def load_column_selection(result: Any) -> Mapping[str, Any]:
    """Return the fields of `result`, as `load_result_fields` does, after checking that it lists selected columns.

    A result of `reducts` gets the field `reduct`, which is its first reduct: the smallest or the cheapest.
    """
    fields = load_result_fields(result)
    if isinstance(fields.get("reducts"), list):
        fields = {**fields, "reduct": next(iter(fields["reducts"]), [])}
    if not isinstance(fields.get("reduct", fields.get("selected")), list):
        raise InputError(
            "The result has no list of columns. Pass a result of `reduce`, `reducts`, `select` or `update`, or a state."
        )
    return fields


def load_rules(result: Any) -> RulesResult:
    """Return the rule list of `result`, which is anything that `load_result_fields` accepts."""
    if isinstance(result, RulesResult):
        return result
    fields = load_result_fields(result)
    if "default" not in fields:  # every rule list has a default rule
        raise InputError("The result contains no rules. Pass one saved by `sparkred rules --save`, or its state.")
    return deserialize_result(RulesResult, fields)
