"""Weighted subsets: sets of attributes in a form that NumPy and the kernels process in bulk.

A weighted subset is an int64 [1 + word] array: the total weight, then the bitset of the attributes. Subsets sort by
weight, then lexicographically by their sorted attribute indices. As an upper bound, a subset without attributes admits
every set of at most its weight.
"""

from collections.abc import Collection, Sequence, Sized

import numpy as np

from sparkred.pairs.minimal_signatures import build_attribute_bitset, sort_unique_rows, unpack_bitsets
from sparkred.reduction.enumeration.weights import AttributeWeights

# For each byte of a bitset, a key that is lower if the first differing attribute is present.
BYTE_SORT_KEYS = ~np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")


def create_subset(attributes: Collection[int], weights: AttributeWeights) -> np.ndarray:
    """Create the weighted subset of `attributes`."""
    return np.append(weights.compute_total_weight(attributes), build_attribute_bitset(attributes, len(weights)))


def create_weight_bound(max_weight: int, weights: Sized) -> np.ndarray:
    """Return an upper bound that admits the sets of at most `max_weight`."""
    return np.append(max_weight, build_attribute_bitset([], len(weights)))


def merge_subsets(subset_arrays: Sequence[np.ndarray], limit: int) -> np.ndarray:
    """Return the first `limit` distinct weighted subsets of `subset_arrays`, in sort order."""
    subsets = np.concatenate(subset_arrays)
    word_keys = BYTE_SORT_KEYS.take(subsets[:, 1:].view(np.uint8)).view(">u8")
    return sort_unique_rows(subsets, [subsets[:, 0], *word_keys.T])[:limit]


def list_attribute_names[Name](subsets: np.ndarray, names: Sequence[Name]) -> list[list[Name]]:
    """Return the `names` of the attributes of each of `subsets`. Attributes beyond `names` are omitted."""
    bit_indices = np.flatnonzero(unpack_bitsets(subsets[:, 1:], len(names)))
    flat_names = np.array(names, object).take(bit_indices % len(names)).tolist()
    offsets = np.searchsorted(bit_indices, np.arange(len(subsets) + 1) * len(names)).tolist()
    # A comprehension would take several times as long, because it lets the garbage collector run between the lists.
    return list(map(flat_names.__getitem__, map(slice, offsets, offsets[1:], strict=False)))
