"""Present a state version with renamed columns, so that a batch is merged into it and the commit rewrites its rows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, override

import msgspec
import pyarrow as pa

from sparkred.errors import InputError
from sparkred.io.column_names import find_column, get_name_sort_key, normalize_name
from sparkred.io.dataset import DerivedPartition, InMemoryPartition, Partition, collect_table
from sparkred.model.summary import StoredModel
from sparkred.state.data.rows import StoredRows
from sparkred.state.drift.thresholds import rename_thresholds
from sparkred.state.merge.column_patterns import PatternRenamer
from sparkred.state.metadata.schema import StateSchema
from sparkred.state.metadata.version import StateVersion

# The stored fields whose value is a column name, or a list of column names.
COLUMN_NAME_FIELDS = {
    "added",
    "attribute",
    "attributes",
    "candidates",
    "carried",
    "columns",
    "group",
    "id",
    "id_column",
    "keep",
    "label",
    "label_column",
    "name",
    "named",
    "narrow",
    "predictors",
    "pruned",
    "reduct",
    "removed",
    "runner_up",
    "selected",
    "together_with",
    "unconfirmed",
    "unstored",
    "weight",
}
# The stored fields whose value is a dictionary keyed by column name.
COLUMN_KEYED_FIELDS = {
    "columns",
    "column_costs",
    "cost_groups",
    "declared",
    "domains",
    "dropped",
    "forced",
    "left_out",
    "marginal_gains",
    "positive_rows_without",
    "reasons",
    "suspects",
    "types",
    "units",
}


def apply_column_renames(state: StateVersion, entries: Collection[str]) -> StateVersion:
    """Return a view of `state` with the OLD=NEW `entries` of --rename applied, or `state` if none changes a name.

    Raises:
        InputError: If an entry is malformed, names an unknown column, or conflicts with another name.
    """
    old_data = state.content
    old_schema = old_data.shape
    new_names = _parse_rename_entries(old_schema, entries)
    if not new_names:
        return state
    old_names = old_schema.known_columns
    pattern_renamer = PatternRenamer(old_names, new_names)
    new_data = replace(
        old_data,
        shape=_rename_in_schema(old_schema, pattern_renamer),
        summary=_rename_in_summary(old_data.summary, pattern_renamer),
        drift_thresholds=rename_thresholds(old_data.drift_thresholds, old_names, pattern_renamer.rename_pattern),
    )
    new_manifest = replace(state.manifest, content=new_data)
    return RenamedStateVersion(state.directory, state.version, new_manifest, original=state, new_names=new_names)


def _parse_rename_entries(state_schema: StateSchema, entries: Collection[str]) -> dict[str, str]:
    """Return the new name of each column of `state_schema` that the OLD=NEW `entries` rename, by old name.

    Skip an entry that has already been applied, so that --rename is idempotent.
    """
    column_names = state_schema.known_columns
    new_names: dict[str, str] = {}
    for entry in entries:
        old_name, new_name = _split_rename_entry(entry, column_names)
        if new_name in column_names and old_name not in column_names:
            continue
        old_name = find_column(old_name, column_names, "--rename", by_position=False)
        names_in_use = [*state_schema.arrow_schema.names, *new_names.values()]
        is_new_name_in_use = normalize_name(new_name) in {
            normalize_name(name) for name in names_in_use if name != old_name
        }
        if old_name in new_names or is_new_name_in_use:
            raise InputError(
                f"--rename cannot rename {old_name!r} to {new_name!r}, because one of the names is in use. Rename each "
                "column once, to a unique name; to reuse a name, rename or retire its column in an earlier update."
            )
        new_names[old_name] = new_name
    return new_names


def _split_rename_entry(entry: str, column_names: Collection[str]) -> tuple[str, str]:
    """Split `entry` into the old and the new name, at the first `=` that follows one of `column_names`.

    Names may contain `=`. If no prefix is a column name, split at the first `=`.
    """
    splits = [(entry[:index], entry[index + 1 :]) for index, character in enumerate(entry) if character == "="]
    default_split = splits[0] if splits else ("", "")
    old_name, new_name = next(((old, new) for old, new in splits if old in column_names), default_split)
    if not old_name or not new_name.strip():
        raise InputError(f"--rename entries must have the form OLD=NEW, got {entry!r}.")
    return old_name, new_name


def _rename_in_schema(old_schema: StateSchema, pattern_renamer: PatternRenamer) -> StateSchema:
    """Return `old_schema` with the new names of `pattern_renamer`, in its columns and in its read options."""
    new_schema = StateSchema(**_replace_column_names(vars(old_schema), pattern_renamer.new_names))
    return replace(
        new_schema,
        read_options=pattern_renamer.rename_read_options(old_schema.read_options),
        unstored=[name for name in new_schema.unstored if name not in new_schema.types],  # its name may be reused
    )


def _rename_in_summary[Summary](old_summary: Summary, pattern_renamer: PatternRenamer) -> Summary:
    """Return the model summary `old_summary` with the new names of `pattern_renamer`, in its fields and options."""
    old_fields = msgspec.to_builtins(old_summary)
    new_fields = _replace_column_names(old_fields, pattern_renamer.new_names)
    new_roles = new_fields["roles"]
    new_fields["options"] = pattern_renamer.rename_model_options(old_fields["options"], new_roles)
    if result_options := old_fields["result"].get("options"):
        new_fields["result"]["options"] = pattern_renamer.rename_model_options(result_options, new_roles)
    # Candidates and attributes are stored in name order, which the new names may change.
    new_roles["candidates"].sort(key=get_name_sort_key)
    for section in (new_fields, new_fields["result"]):
        section.get("attributes", []).sort(key=lambda attribute: get_name_sort_key(attribute["name"]))
    return msgspec.convert(new_fields, type(old_summary))


def _replace_column_names(value: Any, new_names: Mapping[str, str], field_name: str = "") -> Any:
    """Recursively apply `new_names` to the column names in `value`, the JSON-like content of the field `field_name`."""
    if isinstance(value, dict) and field_name in COLUMN_KEYED_FIELDS:
        return {new_names.get(key, key): _replace_column_names(item, new_names) for key, item in value.items()}
    if isinstance(value, dict):
        is_rule = "conditions" in value  # The `label` of a decision rule is a class, not a column name.
        return {key: _replace_column_names(item, new_names, "" if is_rule else key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_column_names(item, new_names, field_name) for item in value]
    if isinstance(value, str) and field_name in COLUMN_NAME_FIELDS:
        return new_names.get(value, value)
    return value


@dataclass(frozen=True)
class _RenamedSegmentPartition(DerivedPartition):
    """A stored partition that is read by the new column names."""

    old_names: Mapping[str, str]  # by new name

    @override
    def read(self, columns: Sequence[str]) -> pa.Table:
        stored_names = [self.old_names.get(name, name) for name in columns]
        return self.parent.read(stored_names).rename_columns(list(columns))


@dataclass(frozen=True)
class RenamedStateVersion(StateVersion):
    """A state version whose manifest has the new column names, while its data files still have the old ones."""

    original: StateVersion
    new_names: dict[str, str]  # by old name

    @cached_property
    def stored_rows(self) -> StoredRows:
        """The rows of the original version, with the new column names."""
        original_rows = self.original.stored_rows
        old_names = {new_name: old_name for old_name, new_name in self.new_names.items()}
        partitions: list[Partition] = [
            _RenamedSegmentPartition(partition, old_names) for partition in original_rows.raw_partitions
        ]
        return replace(original_rows, state_schema=self.content.shape, raw_partitions=partitions)

    @override
    def load_model(self) -> StoredModel:
        """Load the model, and apply the new names to those of its pair state tables that contain attribute names."""
        model = super().load_model()
        pair_states = dict(model.pair_states)
        for table_name, dataset in model.pair_states.items():
            if {"attribute", "attributes"}.intersection(dataset.schema.names):
                old_rows = collect_table(dataset, dataset.schema.names).to_pylist()
                new_table = pa.Table.from_pylist(_replace_column_names(old_rows, self.new_names), dataset.schema)
                pair_states[table_name] = replace(dataset, partitions=[InMemoryPartition(new_table)])
        return replace(model, pair_states=pair_states)
