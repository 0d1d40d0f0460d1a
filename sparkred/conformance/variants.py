"""Find the fitted values that a new value may be another format of.

A *variant* of a value is a fitted value with the same match key (see `compute_match_keys`).
"""

import unicodedata
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.errors import InputError, format_values
from sparkred.io.casts import to_float32_equivalent
from sparkred.io.text.type_inference import normalize_strings
from sparkred.io.types import STRING, get_string_bytes

LONG_DECIMAL_PATTERN = r"^-?\d{1,7}\.\d{10,}$"  # may be a float32 that was printed as a float64

type ValueMapping = dict[Any, Any]  # the fitted value, or None for null, that replaces each new value


@dataclass(frozen=True)
class InputColumn:
    """The values of one id column or categorical column of a new table, cast to the fitted type.

    Attributes:
        name: The column's fitted name.
        table_name: The name of the new table.
        values: The values, which may repeat.
        source_type: The canonical type that they had before the cast.
        is_text_file: Whether the new table is a text file.
        observed_null_tokens: The default null tokens, such as "NA", that were replaced with null in a text file.
        row_indices: For each of `values`, the index of a row that has it, or None if that is unknown.
    """

    name: str
    table_name: str
    values: pa.Array
    source_type: pa.DataType
    is_text_file: bool
    observed_null_tokens: Collection[str] = ()
    row_indices: np.ndarray | None = None

    def describe_mismatch(self, value: Any, fitted_values: Collection[Any], fitted_name: str) -> str:
        """Return a sentence that contrasts `value` with the `fitted_values` of the table called `fitted_name`."""
        position = ""
        if self.row_indices is not None:
            position = f" in row {self.row_indices[pc.index(self.values, value).as_py()] + 1:,}"
        return (
            f"Column {self.name!r} of {self.table_name} has {value!r}{position}, "
            f"and {fitted_name} has {format_values(sorted(fitted_values))}."
        )

    def find_format_equivalents(self, value: Any, variants: set[Any], fitted_name: str) -> set[Any]:
        """Return the `variants` that differ from `value` at most by what a text file loses.

        That is surrounding whitespace and the Unicode composition of a string, and the precision of a float32.

        Raises:
            InputError: There are several, and the new table is a text file.
        """
        equivalents = filter_equivalents(value, variants, normalize_strings) if isinstance(value, str) else variants
        if len(equivalents) > 1 and self.is_text_file:
            raise InputError(
                f"{self.describe_mismatch(value, equivalents, fitted_name)} "
                "A text file cannot distinguish those values. Send it as Parquet or a DataFrame."
            )
        return equivalents


def compute_match_keys(values: pa.Array, is_id: bool = False) -> pa.Array:
    """Normalize `values`, so that those that may be different formats of one value have the same key.

    Text is trimmed, put in Unicode form NFKC and stripped of a trailing ".0", and lowercased unless `is_id` is set.
    A float has the same key as its float32 equivalent. States store hashes of id keys, so those must not change.
    """
    if values.type == pa.float64():
        return pc.min_element_wise(values, to_float32_equivalent(values))
    if values.type != STRING:
        return values
    keys = normalize_strings(values)
    if not is_id:
        keys = pc.utf8_lower(keys)
    concatenated_bytes = get_string_bytes(keys)
    if not unicodedata.is_normalized("NFKC", concatenated_bytes.decode(errors="replace")):
        nfkc_keys = [None if key is None else unicodedata.normalize("NFKC", key) for key in keys.to_pylist()]
        keys = pa.array(nfkc_keys, STRING)
    if b"." not in concatenated_bytes:
        return keys
    if not is_id:
        return pc.replace_substring_regex(keys, r"(?s)^(.+)\.0*$", r"\1")
    # One writer prints a float32 as 0.1, and another as 0.10000000149011612.
    long_decimals = pc.if_else(pc.match_substring_regex(keys, LONG_DECIMAL_PATTERN), keys, None).cast(pa.float64())
    keys = pc.coalesce(to_float32_equivalent(long_decimals).cast(STRING), keys)
    return pc.replace_substring_regex(keys, r"^(-?\d+)\.0*$", r"\1")


def find_variants(
    values: pa.Array, fitted_values: pa.Array, compute_keys: Callable[[pa.Array], pa.Array]
) -> dict[Any, set[Any]]:
    """Return, for each of `values`, the `fitted_values` for which `compute_keys` gives the same key.

    Omit a value that has no match, or that matches only itself.
    """
    keys = compute_keys(values)
    fitted_keys = compute_keys(fitted_values)
    # A batch may have millions of ids, so only keys that differ from a value on either side become Python objects.
    candidate_keys = pa.concat_arrays(
        [keys.filter(pc.not_equal(keys, values)), fitted_keys.filter(pc.not_equal(fitted_keys, fitted_values))]
    )
    if not len(candidate_keys):
        return {}
    fitted_values_by_key: dict[Any, set[Any]] = {}
    for key, value in _filter_by_keys(candidate_keys, fitted_keys, fitted_values):
        fitted_values_by_key.setdefault(key, set()).add(value)
    matched_keys = pa.array(list(fitted_values_by_key), keys.type)
    return {
        value: fitted_values_by_key[key]
        for key, value in _filter_by_keys(matched_keys, keys, values)
        if fitted_values_by_key[key] != {value}
    }


def _filter_by_keys(requested_keys: pa.Array, keys: pa.Array, values: pa.Array) -> list[tuple[Any, Any]]:
    """Return the (key, value) pairs of the parallel arrays `keys` and `values` whose key is in `requested_keys`."""
    mask = pc.is_in(keys, requested_keys)
    return list(zip(keys.filter(mask).to_pylist(), values.filter(mask).to_pylist(), strict=True))


def filter_equivalents(value: str, candidates: set[str], normalize: Callable[[pa.Array], pa.Array]) -> set[str]:
    """Return the `candidates` that `normalize` makes equal to `value`."""
    normalized_value, *normalized_candidates = normalize(pa.array([value, *candidates])).to_pylist()
    return {
        candidate
        for candidate, normalized in zip(candidates, normalized_candidates, strict=True)
        if normalized == normalized_value
    }


def apply_value_mapping(values: pa.Array, value_mapping: Mapping[Any, Any]) -> pa.Array:
    """Replace each of `values` that is a key of `value_mapping` by the mapped value."""
    if not value_mapping:
        return values
    mapping_indices = pc.index_in(values, pa.array(list(value_mapping), values.type))
    replacements = pa.array(list(value_mapping.values()), values.type).take(mapping_indices)
    return pc.if_else(mapping_indices.is_valid(), replacements, values)
