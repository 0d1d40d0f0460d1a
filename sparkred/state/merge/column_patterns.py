"""Rewrite the column patterns (names, globs, positions) in stored options, so that they match the same columns."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sparkred.errors import InputError
from sparkred.io.column_names import find_columns, match_globs, normalize_name
from sparkred.model.costs import match_costs

PATTERN_OPTIONS = ("keep", "ignore", "categorical", "numeric", "attributes")
ROLE_OPTIONS = ("label", "id", "group", "weight")


def _split_missing_entry(entry: str) -> tuple[str, str]:
    """Return the column pattern and the null token of a --missing `entry`. A bare token has the pattern ""."""
    pattern, separator, null_token = entry.partition("=")
    return (pattern, null_token) if pattern and separator else ("", entry)


def _format_missing_entry(pattern: str, null_token: str) -> str:
    """Return the --missing entry that applies `null_token` to the columns that match `pattern`."""
    if "=" in pattern:
        # The first `=` of an entry is its separator, so this must become a glob, in which `[` is special too.
        pattern = re.sub(r"[=[]", "?", pattern)
    return f"{pattern}={null_token}"


def _is_position(pattern: str, columns: Sequence[str]) -> bool:
    """Return whether `pattern` is a column position, such as `2` or `last`, and not the name of one of `columns`."""
    normalized_pattern = normalize_name(pattern)
    return (normalized_pattern.isdecimal() or normalized_pattern in ("first", "last")) and not match_globs(
        [pattern], columns
    )


def resolve_missing_positions(entries: Iterable[str], columns: Sequence[str]) -> list[str]:
    """Replace each position in the --missing `entries` by its name in `columns`, since batches may reorder columns."""
    resolved_entries = []
    for entry in entries:
        pattern, null_token = _split_missing_entry(entry)
        if _is_position(pattern, columns):
            resolved_entries += [
                _format_missing_entry(name, null_token) for name in find_columns([pattern], columns, "--missing")
            ]
        else:
            resolved_entries.append(entry)
    return resolved_entries


@dataclass(frozen=True)
class PatternRenamer:
    """Applies `new_names`, which are keyed by old name, to the options of a state that has `old_columns`."""

    old_columns: Sequence[str]
    new_names: Mapping[str, str]

    def rename_model_options(self, options: Mapping[str, Any], renamed_roles: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `options` of reduce, select or rules with the new names.

        `renamed_roles` has the new names of the label, id, group and weight columns.
        """
        renamed_options = dict(options)
        for option in filter(options.get, PATTERN_OPTIONS):
            renamed_options[option] = [
                new_pattern for pattern in options[option] for new_pattern in self.rename_pattern(pattern)
            ]
        for option in filter(options.get, ROLE_OPTIONS):
            renamed_options[option] = renamed_roles[option]
        if costs := options.get("costs"):  # An exact name takes precedence over the globs, which stay.
            renamed_costs = {
                self.new_names[name]: entry for name, entry in match_costs(costs, list(self.new_names)).items()
            }
            renamed_options["costs"] = {key: costs[key] for key in costs if key not in self.new_names} | renamed_costs
        return renamed_options

    def rename_read_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the read `options` with the new names in their --missing entries."""
        if not options.get("missing"):
            return dict(options)
        entries = []
        for entry in options["missing"]:
            pattern, null_token = _split_missing_entry(entry)
            if not pattern:
                entries.append(entry)
            elif _is_position(pattern, self.old_columns) and match_globs([pattern], list(self.new_names.values())):
                raise InputError(
                    f"--rename cannot use the name {pattern!r}: the stored --missing entry {entry!r} uses it as a "
                    "column position. Choose another name."
                )
            else:
                entries += [
                    _format_missing_entry(new_pattern, null_token) for new_pattern in self.rename_pattern(pattern)
                ]
        renamed_options = {**options, "missing": entries}
        if not entries:  # an empty list would disable the default null tokens
            del renamed_options["missing"]
        return renamed_options

    def rename_pattern(self, pattern: str) -> list[str]:
        """Return patterns that match exactly the columns that `pattern` matched before the rename.

        A glob is kept where possible, so that it still applies to columns that are added later. If it would lose a
        renamed column, the new name is added. If it would gain a column or match none, it is replaced by names.
        """
        if _is_position(pattern, self.old_columns):
            return [pattern]
        # A rename may reuse the name of an unstored column, which then ceases to exist.
        reused_names = {normalize_name(name) for name in self.new_names.values()}
        new_name_by_old = {name: name for name in self.old_columns if normalize_name(name) not in reused_names}
        new_name_by_old |= self.new_names
        old_matches = find_columns([pattern], self.old_columns, None)
        expected_matches = [new_name_by_old[name] for name in old_matches if name in new_name_by_old]
        new_matches = find_columns([pattern], list(new_name_by_old.values()), None)
        if set(new_matches) == set(expected_matches):
            return [pattern]
        if new_matches and set(new_matches) < set(expected_matches):
            return [pattern, *(name for name in expected_matches if name not in new_matches)]
        return expected_matches
