"""Measure the accuracy of models on the columns that `select` and other selectors choose, and its false positives.

    SPARKRED_SHARED=DIRECTORY python benchmarks/run.py accuracy madelon small regression readmission noise informed

DIRECTORY/data has the 17 classification datasets and DIRECTORY/regression the 5 regression datasets, as Parquet files.
Requires the extra `benchmark`. Everything runs on one thread.
"""

import numpy as np
import pandas as pd
from selection_trials import LABEL, PEER_SELECTORS, Trial, list_dataset_names

import sparkred

LABELED_FRACTIONS = (1.0, 0.1)
SEEDS = range(5)
SMALL_DATASET_ROW_LIMIT = 1000
NOISE_TRIAL_COUNT = 40
NOISE_RECORD_COUNT = 400
NORMAL_95TH_PERCENTILE = 1.645
RADIUS_TOLERANCE = 1e-6
# No default of `select` was chosen by its scores on these datasets.
UNTUNED_DATASETS = ("automobile", "connect-4", "dermatology", "house-votes", "musk2", "sick", "concrete", "skillcraft")


def select_with_sparkred(trial, top, **options):
    """Return the columns that `select` chooses with `top` and `options` from the training rows of `trial`."""
    return sparkred.select(trial.training_rows, label=LABEL, top=top, threads=1, **options).selected


def _compare_with_peers(trials, peer_names):
    """Yield a random forest's mean score on each selector's columns, for every dataset and for groups of datasets."""
    records = []
    for trial in trials:
        selections = {"select": select_with_sparkred(trial, trial.selection_size)}
        selections |= {peer_name: trial.select_with_peer(peer_name) for peer_name in peer_names}
        record = {selector: trial.score_forest(column_names) for selector, column_names in selections.items()}
        records.append(record | {"dataset": trial.dataset_name, "labeled_fraction": trial.labeled_fraction})
    scores = pd.DataFrame(records)

    is_untuned = scores["dataset"].isin(UNTUNED_DATASETS)
    groups = dict(list(scores.groupby("dataset")))
    groups |= {f"all datasets, {fraction:.0%} labeled": rows for fraction, rows in scores.groupby("labeled_fraction")}
    groups |= {"tuning datasets": scores[~is_untuned], "untuned datasets": scores[is_untuned], "all": scores}
    for title, rows in groups.items():
        mean_scores = rows[["select", *peer_names]].mean()
        values = {**mean_scores, "margin": mean_scores["select"] - mean_scores[peer_names].max()}
        yield {"case": title} | {heading: f"{value:.2f}" for heading, value in values.items()}


def measure_classification():
    """Compare `select` with every peer on the classification datasets, with all labels and with a tenth of them."""
    trials = (
        Trial("data", name, labeled_fraction, seed)
        for name in list_dataset_names("data")
        for labeled_fraction in LABELED_FRACTIONS
        for seed in SEEDS
    )
    return _compare_with_peers(trials, list(PEER_SELECTORS))


def measure_regression():
    """Compare `select` with the peers that support regression, on the regression datasets."""
    trials = (Trial("regression", name, 1.0, seed) for name in list_dataset_names("regression") for seed in SEEDS)
    return _compare_with_peers(trials, ["forest importance", "LightGBM's gain", "mrmr-selection"])


def measure_madelon():
    """Score a random forest on 10 selected columns of Madelon, whose label depends on interactions."""
    trials = [Trial("data", "madelon", 1.0, seed) for seed in SEEDS]
    scores = [trial.score_forest(select_with_sparkred(trial, 10)) for trial in trials]
    yield {"case": "madelon, 10 columns", "select": np.mean(scores), "worst seed": min(scores)}


def measure_small_datasets():
    """Score a random forest on the columns that `select` chooses without `top`, on each small dataset."""
    for name in list_dataset_names("data"):
        trials = [Trial("data", name, 1.0, seed) for seed in SEEDS]
        if len(trials[0].rows) < SMALL_DATASET_ROW_LIMIT:
            selections = {trial: select_with_sparkred(trial, None) for trial in trials}
            yield {
                "dataset": name,
                "columns": np.mean([len(column_names) for column_names in selections.values()]),
                "select": np.mean([trial.score_forest(selections[trial]) for trial in trials]),
                "all columns": np.mean([trial.score_forest(trial.attribute_names) for trial in trials]),
            }


def measure_readmission():
    """Compare LightGBM's ROC AUC on 8 columns of diabetes-130, selected from 56,000 rows, for the class `<30`."""
    for seed in range(8):
        trial = Trial("data", "readmission", 1.0, seed, max_row_count=84_000)
        auc = trial.score_lightgbm(select_with_sparkred(trial, 8, seed=seed))
        peer_aucs = {
            peer_name: trial.score_lightgbm(trial.select_with_peer(peer_name))
            for peer_name in ("LightGBM's gain", "mrmr-selection")
        }
        yield {"seed": seed, "select": auc, **peer_aucs, "margin": f"{auc - max(peer_aucs.values()):.4f}"}


def _generate_noise_table(duplication, label_type, seed):
    """Return a table with 20 columns that are independent of the label, and the options for `select`.

    The columns are numbers, categories of low and high cardinality, and rare flags. `duplication` sets how records are
    repeated, and `label_type` sets the distribution of the label.
    """
    rng = np.random.default_rng(seed)
    columns = {}
    for index in range(5):
        columns[f"number{index}"] = rng.normal(size=NOISE_RECORD_COUNT)
        columns[f"code{index}"] = rng.integers(2 + index, size=NOISE_RECORD_COUNT).astype(str)
        columns[f"many{index}"] = rng.integers(40, size=NOISE_RECORD_COUNT).astype(str)
        columns[f"flag{index}"] = rng.random(NOISE_RECORD_COUNT) < 0.03
    latent_values = rng.normal(size=NOISE_RECORD_COUNT)
    is_minority = latent_values > NORMAL_95TH_PERCENTILE
    labels_by_type = {
        "balanced classes": latent_values > 0,
        "5% minority class": is_minority,
        "skewed regression target": np.exp(latent_values),
    }
    table = pd.DataFrame(columns | {"record": np.arange(NOISE_RECORD_COUNT), LABEL: labels_by_type[label_type]})
    copy_counts = {"plain": 1, "repeated": 3, "oversampled": np.where(is_minority, 19, 1), "grouped": 12}[duplication]
    table = table.loc[table.index.repeat(copy_counts)].reset_index(drop=True)
    if duplication == "grouped":
        return table.assign(visit=rng.normal(size=len(table))), {"group": "record"}
    return table, {"ignore": "record"}


def count_false_positives():
    """Count the trials in which `select` chooses any column of a table of pure noise."""
    for duplication in ("plain", "repeated", "oversampled", "grouped"):
        record = {f"of {NOISE_TRIAL_COUNT} trials": duplication}
        for label_type in ("balanced classes", "5% minority class", "skewed regression target"):
            record[label_type] = 0
            for seed in range(NOISE_TRIAL_COUNT):
                table, options = _generate_noise_table(duplication, label_type, seed)
                if sparkred.select(table, label=LABEL, threads=1, **options).selected:
                    record[label_type] += 1
        yield record


def _compute_discernibility(column, radius):
    """Return the boolean matrix of the row pairs that `column` discerns. `radius` is None for a categorical column."""
    if radius is None:
        values = np.where(column.isna(), np.nan, column.factorize()[0])
        return np.abs(values[:, None] - values) > 0
    values = column.to_numpy(float)
    return np.abs(values[:, None] - values) > radius * (1 + RADIUS_TOLERANCE)


def _is_valid_informed_reduct(rows, result):
    """Check the reduct in `result` against every pair of `rows`.

    It must discern each relevant pair that any attribute discerns, and each of its columns must be a predictor, be
    unconfirmed, or have a witness pair that no other column of the reduct discerns. A pair is relevant if both rows are
    unlabeled, or if they have different labels.
    """
    labels = pd.factorize(rows[LABEL])[0]
    is_relevant = np.where(labels[:, None] < 0, labels < 0, (labels >= 0) & (labels[:, None] != labels))
    is_discernible = np.zeros_like(is_relevant)
    reduct_column_counts = np.zeros(is_relevant.shape, np.uint8)
    witness_pairs = {}
    for attribute in result.attributes:
        is_discerned = is_relevant & _compute_discernibility(rows[attribute.name], attribute.radius)
        is_discernible |= is_discerned
        if attribute.name in result.reduct:
            reduct_column_counts += is_discerned
        if attribute.name in result.witnesses:
            pair = tuple(result.witnesses[attribute.name].rows)
            if is_discerned[pair]:
                witness_pairs[attribute.name] = pair
    necessary_columns = {name for name, pair in witness_pairs.items() if reduct_column_counts[pair] == 1}
    has_full_coverage = np.array_equal(is_discernible, reduct_column_counts > 0)
    return has_full_coverage and {*necessary_columns, *result.predictors, *result.unconfirmed} == set(result.reduct)


def _score_reducts(trial):
    """Return a random forest's accuracy and the column count for the informed reduct, WIDAR's and all columns."""
    options = {"label": LABEL, "case": "keep", "threads": 1}  # The check and the forest also distinguish case.
    widar_result = sparkred.reduce(trial.training_rows, method="widar", **options)
    informed_result = sparkred.reduce(trial.training_rows, **options)
    if not _is_valid_informed_reduct(trial.training_rows, informed_result):
        raise AssertionError(f"The informed reduct of {trial} has incomplete coverage or an invalid witness.")
    selections = {"informed": informed_result.reduct, "WIDAR": widar_result.reduct, "all": trial.attribute_names}
    accuracies = {name: trial.score_forest(column_names) for name, column_names in selections.items()}
    return accuracies | {f"columns, {name}": len(column_names) for name, column_names in selections.items()}


def measure_informed_reducts():
    """Compare the default reduct with WIDAR's with half the labels hidden, and verify it by brute force."""
    dataset_means = []
    for name in list_dataset_names("data"):
        mean_scores = pd.DataFrame(_score_reducts(Trial("data", name, 0.5, seed)) for seed in range(3)).mean()
        dataset_means.append(mean_scores)
        yield {"dataset": name, **mean_scores}
    yield {"dataset": "mean", **pd.DataFrame(dataset_means).mean()}
