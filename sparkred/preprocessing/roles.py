"""Assign a role to each column, from the options and the schema alone."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from sparkred.errors import InputError, format_values
from sparkred.io.column_names import (
    find_column,
    find_columns,
    find_id_columns,
    get_name_sort_key,
    list_id_columns,
    match_globs,
)
from sparkred.io.dataset import Dataset
from sparkred.io.types import get_canonical_type
from sparkred.options.base import IdColumns
from sparkred.options.columns import ColumnOptions
from sparkred.options.model import SelectOptions
from sparkred.preprocessing.limits import check_column_count
from sparkred.results.columns import (
    COMPOSITE_ID_REASON,
    GROUP_REASON,
    ID_REASON,
    LABEL_REASON,
    PASSTHROUGH_REASON,
    WEIGHT_REASON,
)

# Reasons why a column is not an attribute. States and saved results store these values, and code compares them,
# so they must not change.
IGNORED_REASON = "named in --ignore"
NESTED_REASON = "nested or binary"
TIME_REASON = "the time column"
IDENTIFIER_REASON_PREFIX = "identifier"  # starts each of the reasons below
ROW_NAME_REASON = "identifier-like: the file's unnamed first column"
RARE_VALUES_REASON = "identifier-like: most of its values occur three times or fewer"
UNIQUE_VALUES_REASON = "identifier-like: every row has its own value"
CONSECUTIVE_INTEGERS_REASON = "identifier-like: consecutive whole numbers"
ID_NAME_REASON = "identifier-like: named as an id, and most of its numbers occur three times or fewer"

GLOB_CHARACTERS = frozenset("*?[")


@dataclass(frozen=True)
class ColumnRoles:
    """The role of each column of a table. The field names are keys of the stored state.

    Attributes:
        label: The label column.
        id: The column or columns that identify a row.
        candidates: The columns that become attributes unless they are identifier-like, in tie-breaking order.
        forced: Type overrides, "categorical" or "numeric", from an option or from the file's own declaration.
        named: The columns that an option names explicitly. They are never excluded as identifier-like.
        keep: The columns that every result must contain.
        left_out: The reason why each excluded column is not an attribute.
        group: The column that assigns rows to groups.
        weight: The column of row weights.
        measured: Whether the label is a regression target, or None to infer that from its values.
        carried: Pass-through columns, which a state stores although they have no other role.
        is_stored: Whether the rows belong to a state. If so, the caller decides whether `Profile.sentinels` are errors.
    """

    label: str | None
    id: IdColumns | None
    candidates: list[str]
    forced: dict[str, str]
    named: set[str]
    keep: list[str]
    left_out: dict[str, str]
    group: str | None = None
    weight: str | None = None
    measured: bool | None = None
    carried: list[str] = field(default_factory=list)
    is_stored: bool = False

    @property
    def _non_attribute_columns(self) -> list[str]:
        """The id, label, group, weight and pass-through columns, without duplicates."""
        names = dict.fromkeys((*list_id_columns(self.id), self.label, self.group, self.weight, *self.carried))
        return [name for name in names if name is not None]

    @property
    def required_columns(self) -> list[str]:
        """All columns that must be read, with the candidates last."""
        return self._non_attribute_columns + self.candidates

    def exclude_columns(self, exclusion_reasons: Mapping[str, str]) -> ColumnRoles:
        """Return a copy in which the columns of `exclusion_reasons` are excluded and no longer candidates."""
        candidates = [name for name in self.candidates if name not in exclusion_reasons]
        return replace(self, candidates=candidates, left_out=self.left_out | dict(exclusion_reasons))

    def update_for_columns(self, column_names: Collection[str], options: ColumnOptions) -> ColumnRoles:
        """Return the roles for a state that has `column_names` after a batch added or retired columns.

        The globs in `options.categorical` and `options.numeric` apply to the added columns.
        """
        candidate_set = set(column_names) - set(self._non_attribute_columns)
        added_columns = sorted(candidate_set - set(self.candidates))
        added_overrides = dict.fromkeys(match_globs(options.categorical, added_columns), "categorical")
        added_overrides |= dict.fromkeys(match_globs(options.numeric, added_columns), "numeric")
        type_overrides = self.forced | added_overrides
        return replace(
            self,
            is_stored=True,
            candidates=sorted(candidate_set, key=get_name_sort_key),
            forced={name: type_name for name, type_name in type_overrides.items() if name in candidate_set},
            named=(self.named | set(added_overrides)) & candidate_set,
            keep=[name for name in self.keep if name in candidate_set],
            left_out={name: reason for name, reason in self.left_out.items() if name not in candidate_set},
            group=self.group if self.group in column_names else None,
            weight=self.weight if self.weight in column_names else None,
            carried=[name for name in self.carried if name in column_names],
            measured=bool(self.measured),  # new rows never turn classes into a regression target
        )


def _resolve_type_overrides(options: ColumnOptions, column_names: list[str]) -> dict[str, str]:
    """Map each of `column_names` that --categorical or --numeric matches to that type. A name overrides a glob."""
    categorical_columns = set(find_columns(options.categorical, column_names, "--categorical"))
    numeric_columns = set(find_columns(options.numeric, column_names, "--numeric"))
    overlap = categorical_columns & numeric_columns
    ambiguous_columns = [name for name in overlap if (name in options.categorical) == (name in options.numeric)]
    if ambiguous_columns:
        raise InputError(
            f"--categorical and --numeric both name {format_values(sorted(ambiguous_columns))}. "
            "List each column in only one of them."
        )
    numeric_columns -= overlap & set(options.categorical)
    return dict.fromkeys(categorical_columns, "categorical") | dict.fromkeys(numeric_columns, "numeric")


def _resolve_regression_override(
    label_column: str | None, dataset: Dataset, options: ColumnOptions, type_overrides: dict[str, str]
) -> bool | None:
    """Return whether `options` or `dataset` declare `label_column` a regression target, or None if neither says.

    Globs in --numeric are meant for the attributes, so they do not make the label a regression target.
    """
    exact_names = [name for name in options.numeric if name == label_column or GLOB_CHARACTERS.isdisjoint(name)]
    if label_column in find_columns(exact_names, dataset.schema.names, "--numeric"):
        return True
    declared_types = (type_overrides.get(str(label_column)), dataset.declared_types.get(str(label_column)))
    return False if "categorical" in declared_types else None


def _resolve_non_attribute_roles(
    column_names: list[str], options: ColumnOptions, passthrough_patterns: Collection[str]
) -> ColumnRoles:
    """Resolve the label, id, group, weight and pass-through columns. The other fields of the result are empty."""
    label = None if options.label is None else find_column(options.label, column_names, "--label")
    id_columns = None if options.id is None else find_id_columns(options.id, column_names)
    id_names = list_id_columns(id_columns)
    if label in id_names:
        raise InputError(f"--label and --id both name {label!r}. Set them to different columns.")
    group = None if options.group is None else find_column(options.group, column_names, "--group")
    weight = None if options.weight is None else find_column(options.weight, column_names, "--weight")
    for flag, name, reserved_names in (("--group", group, [label]), ("--weight", weight, [label, *id_names, group])):
        if name is not None and name in reserved_names:
            raise InputError(f"{flag} names {name!r}, which already has another role. Set it to a different column.")
    return ColumnRoles(
        label=label,
        id=id_columns,
        candidates=[],
        forced={},
        named=set(),
        keep=[],
        left_out={},
        group=group,
        weight=weight,
        carried=find_columns(passthrough_patterns, column_names, "--store"),
    )


def _reject_nested_role_columns(roles: ColumnRoles, nested_columns: Collection[str]) -> None:
    """Raise InputError if a label, id, group, weight or pass-through column of `roles` is in `nested_columns`."""
    flags_and_names = [
        ("--label", roles.label),
        *(("--id", name) for name in list_id_columns(roles.id)),
        ("--group", roles.group),
        ("--weight", roles.weight),
        *(("--store", name) for name in roles.carried),
    ]
    for flag, name in flags_and_names:
        if name in nested_columns:
            raise InputError(
                f"{flag} names {name!r}, which contains nested or binary data. Set it to a column of scalar values."
            )


def _collect_exclusion_reasons(
    dataset: Dataset, options: ColumnOptions, roles: ColumnRoles, nested_columns: Collection[str]
) -> dict[str, str]:
    """Map each column of `dataset` that cannot be an attribute to the reason. Of several reasons, the last applies."""
    reasons = dict.fromkeys(nested_columns, NESTED_REASON)
    reasons |= {name: reason for name, reason in dataset.excluded_columns.items() if name not in roles.keep}
    reasons |= dict.fromkeys(find_columns(options.ignore, dataset.schema.names, "--ignore"), IGNORED_REASON)
    reasons |= dict.fromkeys(roles.carried, PASSTHROUGH_REASON)
    for name, reason in ((roles.group, GROUP_REASON), (roles.weight, WEIGHT_REASON), (roles.label, LABEL_REASON)):
        if name is not None:
            reasons[name] = reason
    id_names = list_id_columns(roles.id)
    return reasons | dict.fromkeys(id_names, ID_REASON if len(id_names) == 1 else COMPOSITE_ID_REASON)


def assign_roles(dataset: Dataset, options: ColumnOptions, passthrough_patterns: Collection[str] = ()) -> ColumnRoles:
    """Resolve the column names in `options` against the schema of `dataset`, without reading any rows.

    `passthrough_patterns` are the names or globs of --store.

    Raises:
        InputError: An option names an unknown or unsuitable column, two options conflict, or there are too many
            columns.
    """
    column_names = dataset.schema.names
    roles = _resolve_non_attribute_roles(column_names, options, passthrough_patterns)
    nested_columns = [column.name for column in dataset.schema if get_canonical_type(column.type) is None]
    _reject_nested_role_columns(roles, nested_columns)

    roles = replace(roles, keep=find_columns(options.keep, column_names, "--keep"))
    reasons = _collect_exclusion_reasons(dataset, options, roles, nested_columns)
    for name in roles.keep:
        if name in reasons:
            raise InputError(
                f"--keep names {name!r}, which is not an attribute ({reasons[name]}). Remove it from --keep."
            )
    candidates = sorted((name for name in column_names if name not in reasons), key=get_name_sort_key)
    can_screen = isinstance(options, SelectOptions) and getattr(options, "state", None) is None
    check_column_count(len(candidates), can_screen)

    type_overrides = _resolve_type_overrides(options, column_names)
    return replace(
        roles,
        candidates=candidates,
        forced=dataset.declared_types | type_overrides,
        named={*type_overrides, *roles.keep},
        left_out={name: reasons[name] for name in sorted(reasons, key=get_name_sort_key) if name != roles.label},
        measured=_resolve_regression_override(roles.label, dataset, options, type_overrides),
    )
