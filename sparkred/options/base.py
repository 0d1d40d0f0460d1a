"""Declare each option once, as a dataclass field that defines its type, validation, flag, TOML key and help."""

import csv
import dataclasses
import numbers
import os
import types
from collections.abc import Collection, Iterable, Mapping
from fractions import Fraction
from typing import Any, Self, Union, get_args, get_origin

from sparkred.errors import InputError

NameList = Collection[str]  # or one comma-separated string
WeightMapping = Mapping[Any, float]  # an alternative to a `NameList` of NAME=WEIGHT entries
IdColumns = str | list[str]  # the id column, or the columns of a composite id
PathOrUri = str | os.PathLike[str]
CostsInput = PathOrUri | Any  # also a table or a mapping
VALUE_TYPE_BY_ANNOTATION: dict[Any, type] = {
    bool: bool,
    int: int,
    float: float,
    str: str,
    NameList: tuple,
    WeightMapping: tuple,
    os.PathLike[str]: str,
}
VALUE_TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", bool: "true or false", tuple: "a list of names"}


def declare_option(
    default: Any, help: str, metavar: str | None = None, choices: Iterable[str] = (), has_flag: bool = True
) -> Any:
    """Return the dataclass field that declares an option.

    Args:
        default: The value of an option that is omitted or None.
        help: Complete sentences for `--help` and for the docstrings, with other options written as flags. If `default`
            is None, a last sentence that starts with "Default:" says what applies instead.
        metavar: The placeholder for the value in `--help`. "DATA" marks an option that takes a table.
        choices: The allowed values, if they are limited.
        has_flag: False for an option that only Python callers can pass.
    """
    metadata = {"help": help, "choices": tuple(choices), "metavar": metavar, "flag": has_flag}
    return dataclasses.field(default=default, metadata=metadata)


def format_flag(name: str) -> str:
    """Return the command-line flag for the keyword `name`, such as `--max-rules` for `max_rules`."""
    return "--" + name.rstrip("_").replace("_", "-")


def get_option_type(field: dataclasses.Field[Any]) -> type | None:
    """Return the type that values of `field` are converted to, or None for a table or session, which is used as is."""
    annotations = get_args(field.type) if get_origin(field.type) is Union else [field.type]
    value_types = [VALUE_TYPE_BY_ANNOTATION.get(member) for member in annotations if member is not types.NoneType]
    return value_types[0] if all(value_types) else None


def to_exact_fraction(value: float) -> Fraction:
    """Return the decimal that the user wrote for `value`, such as 1/10 for 0.1, without binary rounding error."""
    return Fraction(str(value))


def _coerce_value(value: Any, value_type: type) -> Any:
    """Convert `value` to `value_type`, and raise if the conversion would lose information."""
    if value_type is tuple:
        if isinstance(value, dict):  # iterating would silently drop its values
            raise TypeError(value)
        if isinstance(value, str):
            return tuple(next(csv.reader([value]), []))
        return tuple(str(item) for item in value)
    if value_type is str:
        return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if value_type is int and isinstance(value, numbers.Real) and value != int(float(value)):
        raise ValueError(value)
    if value_type is bool and value not in (True, False):
        raise ValueError(value)
    return value_type(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptionGroup:
    """A group of related options, converted to their declared types and validated on construction.

    A value of None selects the default. A class that inherits from several groups has all their options, and the
    `validate_values` and `iter_inapplicable_options` of every base apply, without calls to `super()`.
    """

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value_type = get_option_type(field) if field.metadata else None
            if value_type is not None:
                object.__setattr__(self, field.name, self._parse_field(field, value_type))
        self._resolve_dependent_defaults()
        for group in type(self).__mro__:
            if validate_values := vars(group).get("validate_values"):
                validate_values(self)

    def _parse_field(self, field: dataclasses.Field[Any], value_type: type) -> Any:
        """Return the value of `field` converted to `value_type`, after checking it against the field's choices."""
        value = getattr(self, field.name)
        if isinstance(value, Mapping) and WeightMapping in get_args(field.type):
            value = [f"{name}={weight}" for name, weight in value.items()]
        if isinstance(value, list | tuple) and NameList in get_args(field.type):  # such as a composite id
            value_type = tuple
        try:
            value = field.default if value is None else _coerce_value(value, value_type)
        except (TypeError, ValueError, OverflowError, csv.Error) as error:
            raise _create_invalid_value_error(field.name, value, VALUE_TYPE_DESCRIPTIONS[value_type]) from error
        choices = field.metadata["choices"]
        if choices and value is not None and value not in choices:
            raise _create_invalid_value_error(field.name, value, f"one of {', '.join(choices)}")
        return value

    def _resolve_dependent_defaults(self) -> None:
        """Set the defaults that depend on other options. This hook runs during construction, before validation."""

    def validate_values(self) -> None:
        """Raise `InputError` for values that are out of range or contradict each other."""

    def iter_inapplicable_options(self) -> Iterable[tuple[str, str]]:
        """Yield `(name, condition)` for each option that has no effect, given the values of the others.

        The condition completes the sentence "--name does not apply ...".
        """
        return ()

    def list_inapplicable_options(self) -> list[tuple[str, str]]:
        """Combine `iter_inapplicable_options` of this class and of each of its bases."""
        inapplicable: list[tuple[str, str]] = []
        for group in type(self).__mro__:
            if iter_options := vars(group).get("iter_inapplicable_options"):
                inapplicable.extend(iter_options(self))
        return inapplicable

    def reject_inapplicable_options(self) -> None:
        """Raise `InputError` for an option that is set but has no effect.

        This is separate from `validate_values`, which stored options must pass too.
        """
        self.reject_options_if_set(self.list_inapplicable_options())

    def reject_options_if_set(self, inapplicable: Iterable[tuple[str, str]]) -> None:
        """Raise `InputError` if an option in the `(name, condition)` pairs of `inapplicable` has been set."""
        for name, condition in inapplicable:
            if self.get_non_default_values([name]):
                raise InputError(f"{format_flag(name)} does not apply {condition}. Omit it.")

    def check_option(self, name: str, is_valid: bool, requirement: str) -> None:
        """Unless `is_valid`, raise an `InputError` that says that the option `name` must be `requirement`."""
        if not is_valid:
            raise _create_invalid_value_error(name, getattr(self, name), requirement)

    def check_minimum(self, name: str, minimum: int) -> None:
        """Raise `InputError` if the integer option `name` is below `minimum`. None is accepted."""
        value = getattr(self, name)
        self.check_option(name, value is None or value >= minimum, f"an integer >= {minimum}")

    @classmethod
    def get_field_names(cls) -> list[str]:
        """Return the names of all fields, inherited ones included."""
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def pop_from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """Build this group from the entries of `keywords` that belong to it, and remove those entries."""
        return cls(**{name: keywords.pop(name) for name in cls.get_field_names() if name in keywords})

    def extract_options[Group: OptionGroup](self, group: type[Group], **overrides: Any) -> Group:
        """Build a `group` from the options that it has in common with this object, and from `overrides`."""
        return group.pop_from_keywords(vars(self) | overrides)

    def get_non_default_values(self, names: NameList | None = None) -> dict[str, Any]:
        """Return the options that differ from their defaults, limited to `names` unless that is None."""
        fields = [field for field in dataclasses.fields(self) if names is None or field.name in names]
        return {
            field.name: value
            for field in fields
            # `!=` would compare each cell of a table with None.
            if (value := getattr(self, field.name)) is not field.default
            and (field.default is None or value != field.default)
        }


def _create_invalid_value_error(name: str, value: Any, requirement: str) -> InputError:
    return InputError(f"{format_flag(name)} must be {requirement}, got {value!r}.")
