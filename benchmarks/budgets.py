"""Compare `select --budget` with two baselines, by the held-out score of LightGBM on the columns that each can afford.

    SPARKRED_SHARED=DIRECTORY python benchmarks/run.py budgets

DIRECTORY has the public datasets in data/, imbalanced/ and regression/. Requires the extra `benchmark`.
"""

from dataclasses import astuple

import numpy as np
import pandas as pd
from selection_trials import LABEL, Trial, cache_on_disk
from sklearn.metrics import accuracy_score, r2_score

import sparkred

# The search was tuned on other datasets (adult, communities, cylinder-bands, grid-stability, kr-vs-kp, musk2 and
# telco-churn) and with other seeds.
DATASETS = (
    ("data", "connect-4"),
    ("data", "sick"),
    ("imbalanced", "claims-fraud"),
    ("imbalanced", "online-shoppers"),
    ("regression", "residential-building"),
    ("regression", "skillcraft"),
)
SEEDS = range(100, 105)  # of the split and of the prices
BUDGET_FRACTIONS = (0.1, 0.25)
MAX_ROW_COUNT = 6000
MEAN_GROUP_SIZE = 2
MAX_PRICE = 100
BASELINES = ("LightGBM's gain per cost", "cost-blind select")


def draw_costs(trial):
    """Assign the attributes of `trial` to random groups with log-uniform prices, and return (price, group) by name."""
    rng = np.random.default_rng(trial.seed)
    group_count = len(trial.attribute_names) // MEAN_GROUP_SIZE
    prices = np.round(MAX_PRICE ** rng.random(group_count))
    groups = rng.integers(group_count, size=len(trial.attribute_names))
    return {name: (prices[group], f"group{group}") for name, group in zip(trial.attribute_names, groups, strict=True)}


def compute_total_cost(costs, column_names):
    """Return the sum of the prices in `costs` of the distinct groups of `column_names`."""
    return sum(price for price, _ in {costs[name] for name in column_names})


def fill_budget(ranking, costs, budget):
    """Return the columns of `ranking` in order, skipping each that would exceed `budget`."""
    selected = []
    for name in ranking:
        if compute_total_cost(costs, [*selected, name]) <= budget:
            selected.append(name)
    return selected


def rank_by_gain_per_cost(trial, costs):
    """Rank the attributes of `trial` by their group's summed LightGBM gain, divided by its price."""
    columns = pd.DataFrame.from_dict(costs, orient="index", columns=["price", "group"])
    columns["gain"] = _compute_lightgbm_gains(astuple(trial))
    gain_per_cost = columns.groupby("group")["gain"].transform("sum") / columns["price"]
    return list(gain_per_cost.sort_values(ascending=False, kind="stable").index)


def score_columns(trial, column_names):
    """Return LightGBM's held-out ROC AUC (two classes), accuracy (more classes) or R² on `column_names`, in percent."""
    return 100 * _score_columns(astuple(trial), sorted(column_names))


@cache_on_disk
def _compute_lightgbm_gains(trial_fields):
    trial = Trial(*trial_fields)
    return trial.fit_lightgbm(trial.attribute_names).feature_importances_


@cache_on_disk
def _score_columns(trial_fields, column_names):
    trial = Trial(*trial_fields)
    labels = trial.test_rows[LABEL]
    if not trial.is_regression and labels.nunique() == 2:
        return trial.score_lightgbm(column_names) if column_names else 0.5
    if not column_names:
        return 0.0 if trial.is_regression else labels.value_counts(normalize=True).max()
    predictions = trial.fit_lightgbm(column_names).predict(trial.encode_features(trial.test_rows, column_names))
    return (r2_score if trial.is_regression else accuracy_score)(labels, predictions)


def _run_trial(trial):
    """Yield the score and the spent fraction of each method, for each budget that covers a column of `trial`."""
    costs = draw_costs(trial)
    options = {"label": LABEL, "threads": 1}
    full_ranking = sparkred.select(trial.training_rows, top=min(len(costs), 40), **options).selected
    rankings = dict(zip(BASELINES, (rank_by_gain_per_cost(trial, costs), full_ranking), strict=True))
    for fraction in BUDGET_FRACTIONS:
        budget = fraction * compute_total_cost(costs, costs)
        if min(costs.values())[0] > budget:
            continue
        selections = {"select": sparkred.select(trial.training_rows, costs=costs, budget=budget, **options).selected}
        selections |= {name: fill_budget(ranking, costs, budget) for name, ranking in rankings.items()}
        scores = {name: score_columns(trial, column_names) for name, column_names in selections.items()}
        spent_fraction = compute_total_cost(costs, selections["select"]) / budget
        yield {"dataset": trial.dataset_name, "budget": fraction, "spent": spent_fraction, **scores}


def compare_under_budgets():
    """Yield each method's mean score by dataset and budget, and the margins of `select` with their standard errors."""
    trials = (Trial(*dataset, 1.0, seed, MAX_ROW_COUNT) for dataset in DATASETS for seed in SEEDS)
    scores = pd.DataFrame(record for trial in trials for record in _run_trial(trial))
    for (dataset, fraction), rows in pd.concat([scores, scores.assign(dataset="all")]).groupby(["dataset", "budget"]):
        record = {"dataset": dataset, "budget": f"{fraction:.0%}", "spent by select": f"{rows['spent'].mean():.0%}"}
        record |= {name: f"{rows[name].mean():.2f}" for name in ("select", *BASELINES)}
        for name in BASELINES:
            margins = rows["select"] - rows[name]
            record[f"margin over {name}"] = f"{margins.mean():+.2f} ± {margins.sem():.2f}"
        yield record
