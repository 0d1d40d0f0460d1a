"""Read the option `costs`, and compute the cost of a set of attributes.

`read_costs` converts any input to a `CostMapping`. That form is JSON and is itself a valid input, so a model stores it
in its options and never reads the file again.
"""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Self

import numpy as np

from sparkred.engine.base import Engine
from sparkred.errors import InputError, format_values
from sparkred.io.column_names import GLOB_CHARACTERS, find_columns, match_globs, normalize_name
from sparkred.io.dataset import collect_table
from sparkred.io.formats.dataframes import is_from_package
from sparkred.io.read_spec import ReadSpec
from sparkred.io.reader import open_for_copy, open_with_spec
from sparkred.options.model import ReduceOptions, SelectOptions
from sparkred.options.read import ReadOptions
from sparkred.results.reduce import ReduceResult
from sparkred.results.select import SelectResult

logger = logging.getLogger(__name__)

COST_TABLE_HEADER = ("column", "cost", "group")  # `group` is optional
COST_TABLE_FORMAT_HINT = "Pass a table with the header `column,cost` or `column,cost,group`"
NO_GROUP_PLACEHOLDERS = ("-", "\N{EN DASH}", "\N{EM DASH}", "none")

CostMapping = dict[str, Any]  # a cost, or the list [cost, group], by column name or glob
_CostRow = tuple[Any, Any, Any]  # the unvalidated column, cost and group


@dataclass(frozen=True)
class AttributeCosts:
    """The cost of each attribute, by index. Costs are decimals, so that 0.1 + 0.2 ties with 0.3.

    Attributes:
        by_attribute: The cost of using each attribute alone, which is the whole cost of its group.
        group_indices: For each attribute, the index of the first attribute of its group, or its own if it has none.
    """

    by_attribute: list[Decimal]
    group_indices: np.ndarray

    @classmethod
    def from_mapping(cls, costs: Any, attribute_names: Sequence[str]) -> Self:
        """Look up each of `attribute_names` in the `CostMapping` `costs`. Raise `InputError` if any has no cost."""
        column_costs, groups = split_costs(match_costs(costs, attribute_names))
        if unpriced_names := [name for name in attribute_names if name not in column_costs]:
            raise InputError(
                f"--costs has no cost for {format_values(unpriced_names)}. Add a row for each, or a row for `*`, which "
                "matches all other columns."
            )
        first_indices: dict[str, int] = {}
        group_indices = [
            first_indices.setdefault(groups[name], index) if name in groups else index
            for index, name in enumerate(attribute_names)
        ]
        return cls([Decimal(str(column_costs[name])) for name in attribute_names], np.array(group_indices, np.int64))

    def compute_total_cost(self, attributes: Iterable[int]) -> float:
        """Return the cost of using `attributes`, in which each group is paid once."""
        return float(sum(self.by_attribute[group] for group in set(self.group_indices[list(attributes)].tolist())))

    def compute_marginal_costs(self, selected: Iterable[int]) -> np.ndarray:
        """Return what each attribute would add to the cost of `selected`, which is 0 if its group is already paid."""
        is_paid = np.isin(self.group_indices, self.group_indices[list(selected)])
        return np.where(is_paid, 0.0, np.array(self.by_attribute, np.float64))


def match_costs(costs: Any, columns: Sequence[str]) -> CostMapping:
    """Return the entry of the `CostMapping` `costs` for each of `columns` that has one, keyed by exact name.

    An exact name takes precedence over a glob, and an earlier glob over a later one.
    """
    entries = {name: costs[name] for name in columns if name in costs}
    for glob in [pattern for pattern in costs if pattern not in entries and _is_glob(pattern)]:
        entries = dict.fromkeys(match_globs([glob], columns), costs[glob]) | entries
    return {name: entries[name] for name in columns if name in entries}


def split_costs(costs: CostMapping) -> tuple[dict[str, float], dict[str, str]]:
    """Return the cost of each key of `costs`, and the group of each key that has one."""
    rows = _list_mapping_rows(costs)
    return {name: cost for name, cost, _ in rows}, {name: group for name, _, group in rows if group}


def compute_list_cost(costs: CostMapping, columns: Sequence[str]) -> float:
    """Return the total cost of `columns`. Raise `InputError` if `costs` lacks one."""
    return AttributeCosts.from_mapping(costs, columns).compute_total_cost(range(len(columns)))


def add_default_costs[Options: ReduceOptions | SelectOptions](options: Options, columns: Sequence[str]) -> Options:
    """Return `options` with the highest known cost for those of `columns` that have none, so an update can proceed."""
    costs: Any = options.costs
    if costs is None or len(entries := match_costs(costs, columns)) == len(columns):
        return options
    unpriced_names = [name for name in columns if name not in entries]
    max_cost = max(split_costs(costs)[0].values())
    logger.warning(
        "The stored costs lack %s, so the highest known cost, %.15g, applies. Set the costs with `sparkred refit "
        "--costs FILE`.",
        format_values(unpriced_names),
        max_cost,
    )
    return replace(options, costs=costs | dict.fromkeys(unpriced_names, max_cost))


def add_cost_fields[Result: ReduceResult | SelectResult](result: Result, costs: Any) -> Result:
    """Return `result` with `cost`, `column_costs` and `cost_groups` from the `CostMapping` `costs`, if there is one."""
    if costs is None:
        return result
    columns = [*(attribute.name for attribute in result.attributes), *result.left_out]
    entries = match_costs(costs, columns)
    column_costs, cost_groups = split_costs(entries)
    total_cost = compute_list_cost(entries, result.chosen)
    return replace(result, cost=total_cost, column_costs=column_costs, cost_groups=cost_groups)


def read_costs(costs: Any, columns: Sequence[str], engine: Engine, data_options: ReadOptions) -> CostMapping | None:
    """Read and validate `costs` for a table that has `columns` and was read with `data_options`.

    `costs` is a table, a mapping or a pandas Series, or else None, which is returned. Globs stay in the result, so that
    they also apply to columns that a state gains later.
    """
    if costs is None:
        return None
    is_mapping = isinstance(costs, Mapping) or (is_from_package(costs, "pandas") and costs.ndim == 1)
    rows = _list_mapping_rows(costs) if is_mapping else _read_table_rows(costs, engine, data_options)
    group_entries = _build_group_entries(rows)
    column_set = set(columns)
    entries: CostMapping = {}
    for pattern, raw_cost, group in rows:
        if _is_blank(pattern):
            raise InputError(f"--costs has a cost, {raw_cost!r}, for no column. {COST_TABLE_FORMAT_HINT}.")
        key = str(pattern)
        if key not in column_set:
            matched_columns = find_columns([key], columns, "--costs")
            key = key if _is_glob(key) else matched_columns[0]
        entry = group_entries[_normalize_group(group)] if _is_group(group) else _parse_cost(pattern, raw_cost)
        if entries.setdefault(key, entry) != entry and key in column_set:  # Of two globs, the earlier one applies.
            raise InputError(f"--costs assigns {key!r} two costs or groups, {entries[key]} and {entry}. Remove one.")
    # Without its column, a name such as `Q1?` would act as a glob. So the columns that it matches get exact entries.
    literal_names = [key for key in entries if key in column_set and _is_glob(key)]
    return entries | match_costs(entries, [*literal_names, *match_globs(literal_names, columns)])


def _is_glob(pattern: str) -> bool:
    return any(character in pattern for character in GLOB_CHARACTERS)


def _is_group(group: Any) -> bool:
    return not _is_blank(group) and _normalize_group(group) not in NO_GROUP_PLACEHOLDERS


def _normalize_group(group: Any) -> str:
    return normalize_name(" ".join(str(group).split()))


def _is_blank(value: Any) -> bool:
    return value is None or not str(value).strip() or (isinstance(value, float) and math.isnan(value))


def _list_mapping_rows(costs: Any) -> list[_CostRow]:
    """Convert the mapping `costs`, whose values are costs or (cost, group) pairs, to rows."""
    return [
        (pattern, *entry) if isinstance(entry, list | tuple) and len(entry) == 2 else (pattern, entry, None)
        for pattern, entry in costs.items()
    ]


def _read_table_rows(cost_table: Any, engine: Engine, data_options: ReadOptions) -> list[_CostRow]:
    """Read the rows of `cost_table`. A table of exactly two columns may have any header.

    Of `data_options`, the encoding applies, and the separators settle an ambiguous cost such as 1,250.
    """
    separators = data_options.apply_value_formats(data_options.get_inferred())
    options = ReadOptions(encoding=data_options.encoding).replace_inferred(
        {"decimal": separators.decimal_separator, "thousands": separators.thousands_separator}
    )
    try:
        dataset = open_for_copy(cost_table, options, engine, verbatim=True, label_column="cost")
    except InputError as error:
        raise InputError(f"--costs cannot be read. {COST_TABLE_FORMAT_HINT}. The cause: {error}") from error
    columns = dataset.schema.names
    columns_by_normalized_name = {normalize_name(name): name for name in columns}
    if {"column", "cost"} <= columns_by_normalized_name.keys():
        columns = [columns_by_normalized_name[name] for name in COST_TABLE_HEADER if name in columns_by_normalized_name]
        if len(columns) == 2 < len(dataset.schema):
            logger.warning(
                "The costs have no column `group`, so each column is paid on its own. If one of %s has the groups, "
                "rename it to `group`.",
                format_values([name for name in dataset.schema.names if name not in columns]),
            )
    elif len(columns) != 2:
        raise InputError(f"--costs has the columns {format_values(columns)}. {COST_TABLE_FORMAT_HINT}.")
    # The names are verbatim, because `*` is a null token.
    patterns, *value_columns = collect_table(dataset, columns).to_pydict().values()
    if dataset.has_inferred_types:
        # The header options are now known, so only the inferred formats are logged again.
        options = replace(options, **dataset.read_options.get_inferred())
        other_columns = [name for name in dataset.schema.names if name != columns[1]]
        read_spec = ReadSpec(
            options, numeric_columns=[columns[1]], categorical_columns=columns[2:], unvalidated_columns=other_columns
        )
        try:
            parsed_table = collect_table(open_with_spec(cost_table, read_spec, engine), columns[1:])
        except InputError:  # its remedies are options of the data table, so prefer to name a cost that has no digit
            for pattern, raw_cost in zip(patterns, value_columns[0], strict=True):
                if not _is_blank(raw_cost) and not any(map(str.isdigit, str(raw_cost))):
                    _parse_cost(pattern, raw_cost)
            raise
        value_columns = list(parsed_table.to_pydict().values())
    groups = value_columns[1] if len(value_columns) > 1 else [None] * len(patterns)
    return list(zip(patterns, value_columns[0], groups, strict=True))


def _build_group_entries(rows: Sequence[_CostRow]) -> CostMapping:
    """Return [cost, group] for each group of `rows`, by normalized name. One row of a group must have its cost."""
    entries: CostMapping = {}
    grouped_rows = [row for row in rows if _is_group(row[2])]
    for pattern, raw_cost, group in sorted(grouped_rows, key=lambda row: _is_blank(row[1])):
        key = _normalize_group(group)
        if key in entries and _is_blank(raw_cost):
            continue
        cost = _parse_cost(pattern, raw_cost)
        group_cost = entries.setdefault(key, [cost, str(group).strip()])[0]
        if group_cost != cost:
            raise InputError(
                f"--costs assigns the group {group!r} two costs, {group_cost:.15g} and {cost:.15g}. A group is paid "
                "once, so write its whole cost in each of its rows, or in only one."
            )
    return entries


def _parse_cost(pattern: Any, raw_cost: Any) -> float:
    """Parse `raw_cost`, the cost of the columns that match `pattern`, as a finite number >= 0."""
    with suppress(ValueError):
        cost = float(str(raw_cost))
        if 0 <= cost < math.inf:
            return cost
    description = "no cost" if _is_blank(raw_cost) else f"the cost {raw_cost!r}"
    raise InputError(
        f"--costs assigns {pattern!r} {description}. Write each cost as a plain finite number >= 0, such as 12.5. "
        "To exclude a column, use --ignore."
    )
