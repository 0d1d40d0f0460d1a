"""Random costs with groups, and the cheapest set of attributes by brute force. It imports nothing from sparkred."""

import itertools
from fractions import Fraction


def make_random_costs(rng, columns, prices, group_count=3):
    """Return a cost from `prices` for each of `columns`. About 60% of the columns are in one of the groups."""
    groups = [(rng.choice(prices), f"panel {index}") for index in range(group_count)]
    return {name: rng.choice(groups) if rng.random() < 0.6 else rng.choice(prices) for name in columns}


def list_purchases(columns, costs):
    """Return the columns of each group, and each ungrouped column, by (cost, name)."""
    purchases = {}
    for name in columns:
        purchases.setdefault(costs[name] if isinstance(costs[name], tuple) else (costs[name], name), []).append(name)
    return purchases


def compute_total_cost(columns, costs):
    return sum(Fraction(str(cost)) for cost, _ in list_purchases(columns, costs))


def find_min_cost(criterion, costs, required=()):
    """Return the lowest cost of a set that contains `required` and satisfies the monotone `criterion`."""
    purchases = list(list_purchases(criterion.attributes, costs).values())
    column_sets = [
        {*required, *itertools.chain.from_iterable(subset)}
        for size in range(len(purchases) + 1)
        for subset in itertools.combinations(purchases, size)
    ]
    column_sets.sort(key=lambda columns: compute_total_cost(columns, costs))
    return compute_total_cost(next(filter(criterion.is_satisfied, column_sets)), costs)
