"""Check the drop reasons of `reduce` and `select` on public tables with few labels, using pandas and SciPy."""

import logging
from collections import Counter
from functools import cache

import numpy as np
import pandas as pd
from common import get_dataset_path, list_dataset_paths
from scipy import stats

import sparkred

BINARY_TABLE_NAMES = ("adult", "kr-vs-kp", "sick")
SPLIT_COUNT_BY_LABELED_FRACTION = {0.02: 5, 0.05: 5, 1.0: 1}
SIGNIFICANCE_LEVEL = 0.05
HEADINGS = (
    "dependencies",
    "false",
    "no signal",
    "significant, visible labels",
    "significant, all labels",
    "too few labels",
)


def compute_p_value(values, labels):
    """Return the p-value of the Kruskal-Wallis test of numeric `values` against `labels`, or else of chi-squared."""
    values = values[labels.notna()]
    labels = labels.dropna()
    if pd.api.types.is_numeric_dtype(values) and values.nunique() > 2:
        groups = [group for _, group in values.dropna().groupby(labels)]
        return stats.kruskal(*groups).pvalue if len(groups) > 1 else 1.0
    codes, _ = pd.factorize(values)
    return stats.chi2_contingency(pd.crosstab(codes, labels.to_numpy())).pvalue


def is_dependency_true(frame, source, target, is_copy):
    """Return whether `target` is a function of `source` in `frame`, and one-to-one if `is_copy`."""
    pairs = frame[[source, target]].drop_duplicates()
    return pairs[source].is_unique and (pairs[target].is_unique or not is_copy)


def count_reasons(path, labeled_fraction, split_count):
    """Run both commands on `split_count` random choices of labels, and count the reasons by heading."""
    frame = pd.read_parquet(path)
    threshold = SIGNIFICANCE_LEVEL / (frame.shape[1] - 1)  # Bonferroni
    get_full_p_value = cache(lambda name: compute_p_value(frame[name], frame["class"]))
    counts = Counter()
    for seed in range(split_count):
        labels = frame["class"].where(np.random.default_rng(seed).random(len(frame)) < labeled_fraction)
        for command in (sparkred.reduce, sparkred.select):
            result = command(frame.assign(**{"class": labels}), label="class", threads=1)
            for name, drop in result.dropped.items():
                if drop.kind == "copy" or drop.reason.startswith("determined by"):
                    counts["dependencies"] += 1
                    counts["false"] += not is_dependency_true(frame, drop.columns[0], name, drop.kind == "copy")
                elif drop.kind == "no signal":
                    counts["no signal"] += 1
                    counts["significant, visible labels"] += bool(compute_p_value(frame[name], labels) < threshold)
                    counts["significant, all labels"] += bool(get_full_p_value(name) < threshold)
                elif drop.kind == "too few labels to tell":
                    counts["too few labels"] += 1
    return counts


def check_drop_reasons():
    """Yield the number of stated and of false reasons for each table and fraction of labels, with totals."""
    logging.disable(logging.WARNING)
    paths = [*list_dataset_paths("imbalanced"), *map(get_dataset_path, BINARY_TABLE_NAMES)]
    for labeled_fraction, split_count in SPLIT_COUNT_BY_LABELED_FRACTION.items():
        counts_by_table = {path.stem: count_reasons(path, labeled_fraction, split_count) for path in paths}
        counts_by_table["total"] = sum(counts_by_table.values(), Counter())
        for table_name, counts in counts_by_table.items():
            record = {"labels": f"{labeled_fraction:.0%}", "table": table_name}
            yield record | {heading: counts[heading] for heading in HEADINGS}
