"""Measure the default reduct when 2% or 5% of the rows have a label.

    SPARKRED_SHARED=DIRECTORY python benchmarks/run.py few-labels few-labels-noise

DIRECTORY/imbalanced and DIRECTORY/data have the datasets, as Parquet files. Requires the extra `benchmark`. Everything
runs on one thread, and the baselines are cached in the work directory.
"""

from dataclasses import astuple, replace

import numpy as np
import pandas as pd
from selection_trials import LABEL, Trial, cache_on_disk

import sparkred

LABELED_FRACTIONS = (0.02, 0.05)
SEEDS = range(5)
MAX_ROW_COUNT = 16_000
NOISE_SEEDS = range(10)
# The number and the ranking of unconfirmed columns were chosen on other splits of these datasets.
TUNING_DATASETS = (
    ("imbalanced", "aps-trucks"),
    ("imbalanced", "claims-fraud"),
    ("imbalanced", "online-shoppers"),
    ("data", "adult"),
    ("data", "readmission"),
)
UNTUNED_DATASETS = (("imbalanced", "telco-churn"), ("data", "sick"), ("data", "kr-vs-kp"), ("data", "musk2"))


def _list_trials(subdirectory, name, seeds):
    """Return a trial of the dataset `name` for each labeled fraction and each of `seeds`."""
    return [
        Trial(subdirectory, name, labeled_fraction, seed, MAX_ROW_COUNT, min_labeled_count=0)
        for labeled_fraction in LABELED_FRACTIONS
        for seed in seeds
    ]


@cache_on_disk
def _find_baseline_reduct(trial_fields, predictors):
    """Return the reduct that starts from `predictors` alone, as the default of release 0.2.0 does."""
    rows = Trial(*trial_fields).training_rows
    return sparkred.reduce(rows, label=LABEL, method="widar", keep=predictors, threads=1).reduct


def _score_reducts(trial):
    """Return LightGBM's ROC AUC and the column count for the default reduct, the baseline and all columns."""
    result = sparkred.reduce(trial.training_rows, label=LABEL, threads=1)
    baseline_reduct = _find_baseline_reduct(astuple(trial), result.predictors)
    selections = {"default": result.reduct, "predictors only": baseline_reduct, "all": trial.attribute_names}
    fully_labeled_trial = replace(trial, labeled_fraction=1.0)
    return {
        **{f"AUC, {name}": trial.score_lightgbm(columns) for name, columns in selections.items()},
        "AUC with all labels, default": fully_labeled_trial.score_lightgbm(result.reduct),
        "AUC with all labels, all": fully_labeled_trial.score_lightgbm(trial.attribute_names),
        **{f"columns, {name}": len(columns) for name, columns in selections.items()},
    }


def measure_reducts():
    """Score LightGBM on each reduct, trained on the few labels, and again after all labels have arrived."""
    dataset_means = []
    for subdirectory, name in (*TUNING_DATASETS, *UNTUNED_DATASETS):
        mean_scores = pd.DataFrame(map(_score_reducts, _list_trials(subdirectory, name, SEEDS))).mean()
        dataset_means.append(mean_scores)
        yield {"dataset": name, **mean_scores}
    yield {"dataset": "mean", **pd.DataFrame(dataset_means).mean()}


def _has_false_predictor(trial):
    """Return whether `select` finds a predictor, as `reduce` does, after the labels of `trial` are shuffled."""
    rows = trial.training_rows
    labels = rows[LABEL].dropna()
    shuffled_labels = pd.Series(np.random.default_rng(trial.seed).permutation(labels), labels.index)
    if shuffled_labels.nunique() < 2:
        return False
    return bool(sparkred.select(rows.assign(**{LABEL: shuffled_labels}), label=LABEL, threads=1).selected)


def count_false_predictors():
    """Count the trials in which shuffled labels yield a predictor."""
    for subdirectory, name in (*TUNING_DATASETS, *UNTUNED_DATASETS):
        trials = _list_trials(subdirectory, name, NOISE_SEEDS)
        yield {"dataset": name, "trials": len(trials), "with a predictor": sum(map(_has_false_predictor, trials))}
