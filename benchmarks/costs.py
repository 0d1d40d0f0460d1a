"""Compare the cost of the reduct from `reduce --costs` with the lowest possible cost, under random prices with groups.

On random tables the optimum comes from brute force, and on public datasets from `reducts`.
"""

import math
from fractions import Fraction

import numpy as np
import pyarrow.parquet as pq
from common import get_dataset_path

import sparkred

TABLE_COUNT = 100
DATASET_NAMES = ("dermatology", "soybean", "mushroom", "sick", "kr-vs-kp", "letter", "adult")
PRICE_LIST_COUNT = 3


def draw_costs(rng, names):
    """Return (cost, group) for each of `names`. Costs are log-uniform from 1 to 200, and groups have random sizes."""
    prices = np.exp(rng.uniform(0, math.log(200), len(names))).round(2)
    groups = rng.integers(len(names), size=len(names))
    return {name: (float(prices[group]), f"g{group}") for name, group in zip(names, groups, strict=True)}


def generate_columns(rng):
    """Return 8 to 20 columns of 30 to 300 rows by name, and the labels. Some columns are noisy copies of others."""
    row_count = rng.integers(30, 301)
    columns = []
    for _ in range(rng.integers(8, 21)):
        category_count = rng.integers(2, 7)
        values = rng.choice(category_count, row_count, p=rng.dirichlet([2] * category_count))
        if columns and rng.random() < 0.3:
            values = np.where(rng.random(row_count) < 0.2, values, columns[rng.integers(len(columns))])
        columns.append(values)
    labels = (columns[0] + columns[1] + (rng.random(row_count) < 0.2)) % rng.integers(2, 4)
    return {f"c{index}": values for index, values in enumerate(columns)}, labels


def count_missed_pairs(columns, labels, selected):
    """Count the pairs with different `labels` that none of the `selected` columns discerns."""
    is_missed = labels[:, None] < labels
    for name in selected:
        is_missed &= columns[name][:, None] == columns[name]
    return int(is_missed.sum())


def find_min_cost(columns, labels, costs, max_missed_count, required):
    """Return the lowest cost of a set of groups that has the `required` columns and misses at most that many pairs."""
    groups = sorted(set(costs.values()))
    first_rows, second_rows = np.nonzero(labels[:, None] < labels)
    signatures = np.zeros(len(first_rows), np.int64)
    for name, values in columns.items():
        signatures |= (values[first_rows] != values[second_rows]) << groups.index(costs[name])
    subsets = np.arange(1 << len(groups))
    contained_counts = np.bincount(signatures, minlength=len(subsets))  # becomes the signatures within each subset
    total_costs = np.zeros(len(subsets))
    for index, (cost, _) in enumerate(groups):
        has_group = subsets >> index & 1 == 1
        contained_counts[has_group] += contained_counts[~has_group]
        total_costs[has_group] += cost
    required_mask = sum({1 << groups.index(costs[name]) for name in required})
    is_feasible = (contained_counts[::-1] <= max_missed_count) & (subsets & required_mask == required_mask)
    return total_costs[is_feasible].min()


def summarize_ratios(ratios):
    """Return the statistics of `ratios`, each of which is a cost divided by its optimum."""
    excess_percentages = 100 * (np.round(ratios, 9) - 1)
    return {
        "runs": len(ratios),
        "optimal": int((excess_percentages == 0).sum()),
        "mean excess %": float(excess_percentages.mean()),
        "worst excess %": float(excess_percentages.max()),
    }


def measure_random_tables(method, coverage):
    """Return the ratios to the optimum, which under the informed method must contain the same predictors."""
    ratios = []
    for seed in range(TABLE_COUNT):
        rng = np.random.default_rng(seed)
        columns, labels = generate_columns(rng)
        costs = draw_costs(rng, list(columns))
        options = {"method": method, "coverage": coverage, "categorical": "*", "threads": 1}
        result = sparkred.reduce(columns | {"class": labels}, label="class", costs=costs, **options)
        conflict_count = count_missed_pairs(columns, labels, columns)
        pair_count = count_missed_pairs(columns, labels, []) - conflict_count
        max_missed_count = conflict_count + math.floor(pair_count * (1 - Fraction(str(coverage))))
        assert count_missed_pairs(columns, labels, result.reduct) <= max_missed_count
        required = result.predictors + result.unconfirmed
        ratios.append(result.cost / find_min_cost(columns, labels, costs, max_missed_count, required))
    return ratios


def measure_dataset(name):
    """Return the ratios to the proven optimum at coverage 1, for several price lists of the dataset `name`."""
    table = pq.read_table(get_dataset_path(name))
    ratios = []
    for seed in range(PRICE_LIST_COUNT):
        costs = draw_costs(np.random.default_rng(seed), table.drop_columns("class").column_names)
        optimum = sparkred.reducts(table, costs, label="class", limit=1, time_limit=math.inf, threads=1).costs[0]
        ratios.append(sparkred.reduce(table, label="class", costs=costs, method="widar", threads=1).cost / optimum)
    return ratios


def compare_with_optimum():
    """Yield the excess cost on random tables for each method and coverage, and then on each public dataset."""
    for method in ("widar", "informed"):
        for coverage in (0.99, 1):
            ratios = measure_random_tables(method, coverage)
            yield {"tables": "random", "method": method, "coverage": coverage} | summarize_ratios(ratios)
    for name in DATASET_NAMES:
        yield {"tables": name, "method": "widar", "coverage": 1} | summarize_ratios(measure_dataset(name))
