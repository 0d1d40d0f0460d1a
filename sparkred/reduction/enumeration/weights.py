"""The integer weights by which the enumeration orders sets of attributes."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

import numpy as np

from sparkred.model.costs import AttributeCosts

MAX_TOTAL_WEIGHT = 1 << 60


@dataclass(frozen=True)
class AttributeWeights:
    """The weight of a set is that of each of its groups, plus 1 for each of its attributes.

    Attributes:
        group_weights: For each attribute, the weight of its group.
        group_indices: For each attribute, the index of the first attribute of its group.
        cost_unit: The greatest common divisor of the costs.
    """

    group_weights: np.ndarray
    group_indices: np.ndarray
    cost_unit: Decimal = Decimal(1)

    def __len__(self) -> int:
        """Return the number of attributes."""
        return len(self.group_weights)

    @classmethod
    def from_costs(cls, costs: AttributeCosts, attribute_count: int) -> Self:
        """Return weights that order sets by cost, then by size. Attributes beyond `costs` are free.

        Digits that do not fit in 64 bits are rounded down, so a lower bound on the weight also bounds the cost.
        """
        weight_per_unit = attribute_count + 1  # One unit of cost must outweigh the size of any set.
        total_cost = sum(costs.by_attribute, Decimal(0)) or Decimal(1)
        exponent = (MAX_TOTAL_WEIGHT // weight_per_unit / total_cost).adjusted()
        integer_costs = [int(cost.scaleb(exponent)) for cost in costs.by_attribute]
        divisor = math.gcd(*integer_costs) or 1
        free_attributes = np.arange(len(integer_costs), attribute_count)
        return cls(
            np.pad([cost // divisor * weight_per_unit for cost in integer_costs], (0, len(free_attributes))),
            np.concatenate([costs.group_indices, free_attributes]),
            cost_unit=Decimal(divisor).scaleb(-exponent),
        )

    def compute_total_weight(self, attributes: Collection[int]) -> int:
        """Return the weight of the set `attributes`."""
        groups = np.unique(self.group_indices[list(attributes)])
        return int(self.group_weights[groups].sum()) + len(attributes)

    def convert_to_cost(self, weight: int) -> float:
        """Return the cost of a set that has `weight`, for weights from `from_costs`."""
        return float(weight // (len(self) + 1) * self.cost_unit)
