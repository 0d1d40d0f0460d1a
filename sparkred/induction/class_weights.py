"""Resolve --class-weight to the cost of misclassifying a row of each class, and find the class of least cost."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import pyarrow as pa

from sparkred.conformance.variants import compute_match_keys
from sparkred.errors import InputError, format_values
from sparkred.io.types import STRING
from sparkred.options.base import NameList
from sparkred.options.model import BALANCED_CLASS_WEIGHT, parse_class_weights
from sparkred.results.rules import DecisionRule


def find_class_name(reference: str, class_names: Collection[str]) -> str | None:
    """Return the one of `class_names` that `reference` denotes, or None.

    Without an exact match, values are compared after normalization, so `1.0` denotes `1`, and `true` denotes `True`.
    """
    if reference in class_names:
        return reference
    reference_key, *class_keys = compute_match_keys(pa.array([reference, *class_names], STRING)).to_pylist()
    matches = [name for name, key in zip(class_names, class_keys, strict=True) if key == reference_key]
    return matches[0] if len(matches) == 1 else None


def reject_unknown_classes(class_weight: NameList, class_names: Collection[str]) -> None:
    """Raise `InputError` if an entry of `class_weight` names none of `class_names`."""
    for name in parse_class_weights(class_weight):
        if find_class_name(name, class_names) is None:
            raise InputError(
                f"--class-weight names {name!r}, which is not a class of the label. "
                f"The classes are {format_values(sorted(class_names))}."
            )


def compute_class_weights(class_weight: NameList, class_totals: Mapping[str, float]) -> dict[str, float]:
    """Return the weight of each class of `class_totals`, in the same order.

    Args:
        class_weight: The value of --class-weight. A class that it does not name has the weight 1, and a name that is
            not a class is ignored, because a batch or a fold may lack a class.
        class_totals: The number of rows of each class, or the sum of their --weight.
    """
    weights = dict.fromkeys(class_totals, 1.0)
    if class_weight == BALANCED_CLASS_WEIGHT:
        positive_totals = {name: total for name, total in sorted(class_totals.items()) if total > 0}
        grand_total = sum(positive_totals.values())
        return weights | {name: grand_total / len(positive_totals) / total for name, total in positive_totals.items()}
    for name, weight in parse_class_weights(class_weight).items():
        class_name = find_class_name(name, class_totals)
        if class_name is not None:
            weights[class_name] = weight
    return weights


def sum_class_totals(rules: Sequence[DecisionRule]) -> dict[str, float]:
    """Sum the `class_totals` of the counted `rules`, which must end with the default rule, by class name."""
    totals = defaultdict[str, float](float)
    for rule in rules:
        for name, total in rule.class_totals.items():
            totals[name] += total
    return dict(sorted(totals.items()))


def find_least_cost_classes(class_totals: Mapping[str, float], class_weights: Mapping[str, float]) -> list[str]:
    """Return the classes whose prediction costs least for rows with `class_totals`. There are several in a tie."""
    weighted_totals = {name: total * class_weights.get(name, 1.0) for name, total in class_totals.items()}
    max_total = max(weighted_totals.values(), default=0.0)
    return [name for name, total in weighted_totals.items() if total == max_total]
