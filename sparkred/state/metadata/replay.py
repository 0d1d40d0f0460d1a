"""Record the outcome of an update, so that a retry of its batch returns the same result."""

import json
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

import msgspec
import pyarrow as pa

from sparkred.errors import CorruptStateError
from sparkred.results.versions import MODEL_CHANGE_FIELDS, BatchCounts, UpdateResult
from sparkred.state.data.directory import StateDirectory
from sparkred.state.data.files import RESULT_DIRECTORY, DataFileWriter, StoredFile
from sparkred.state.metadata.history import HistoryEntry

REPLAYED_FIELDS = (*(field.name for field in fields(BatchCounts)), *MODEL_CHANGE_FIELDS, "drifted", "source_version")
# These can contain ids or values, so they are stored in a file that a vacuum removes with the rows.
SENSITIVE_FIELDS = ("unknown_ids", "refusal", "weakened", "came", "went", "drifted")


def extract_outcome(result: UpdateResult) -> dict[str, Any]:
    """Return the JSON fields of `result` that a replay returns, without those that are zero or empty."""
    result_fields = result.to_dict()
    return {name: result_fields[name] for name in REPLAYED_FIELDS if result_fields[name] or name == "source_version"}


def redact_outcome(outcome: dict[str, Any]) -> dict[str, Any]:
    """Return `outcome` without ids and values, for the permanent history."""
    redacted = {name: value for name, value in outcome.items() if name not in SENSITIVE_FIELDS}
    if "reasons" in outcome:
        redacted["reasons"] = [reason | {"pairs": []} for reason in outcome["reasons"]]
    return redacted


def write_outcome(writer: DataFileWriter, outcome: dict[str, Any]) -> StoredFile | None:
    """Write `outcome` to a file, unless the history's redacted copy is already complete."""
    if redact_outcome(outcome) == outcome:
        return None
    return writer.write_table(RESULT_DIRECTORY, pa.table({"outcome": [json.dumps(outcome)]}))


def restore_outcome(current_result: UpdateResult, entry: HistoryEntry, directory: StateDirectory) -> UpdateResult:
    """Return `current_result` with the counts and reasons of the update that `entry` records."""
    outcome: dict[str, Any] = {"inserted": entry.inserted, "replaced": entry.replaced, "deleted": entry.deleted}
    outcome |= {"extra_columns": entry.extra_columns, "drifted": msgspec.to_builtins(entry.drifted)}
    outcome |= entry.outcome
    if entry.outcome_file is not None:
        with suppress(CorruptStateError):  # If a vacuum has removed the file, the redacted outcome remains.
            outcome |= json.loads(entry.outcome_file.read_table(directory)["outcome"][0].as_py())
    field_types = {field.name: field.type for field in fields(UpdateResult)}
    outcome = {name: value for name, value in outcome.items() if name in field_types}  # skip fields that were removed
    # JSON has no infinity, so `strict=False` reads it from a string.
    values = {name: msgspec.convert(value, field_types[name], strict=False) for name, value in outcome.items()}
    return replace(current_result, **values)
