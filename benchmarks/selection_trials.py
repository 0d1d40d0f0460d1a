"""Train-test splits of the public datasets, peer selectors, and the models that score a list of columns.

A peer is another library's feature selector. Peers see only the labeled rows, with categories as integer codes, and
with medians for missing numbers if they require complete data. Their selections and the models' scores are cached in
the work directory, so a second run recomputes neither.
"""

import warnings
from dataclasses import astuple, dataclass
from functools import cached_property, lru_cache

import joblib
import numpy as np
import pandas as pd
from common import WORK_DIRECTORY, get_dataset_path, list_dataset_paths
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.feature_selection import mutual_info_classif
from sklearn.metrics import roc_auc_score

LABEL = "class"
cache_on_disk = joblib.Memory(WORK_DIRECTORY / "selection", verbose=0).cache


def list_dataset_names(subdirectory):
    """Return the sorted names of the public datasets in `subdirectory`."""
    return sorted(path.stem for path in list_dataset_paths(subdirectory))


@lru_cache(1)
def read_dataset(subdirectory, name):
    """Read the dataset `name` from `subdirectory`. "readmission" is diabetes-130 with `<30` as the positive class."""
    if name == "readmission":
        table = read_dataset(subdirectory, "diabetes-130")
        return table.assign(**{LABEL: np.where(table[LABEL] == "<30", "yes", "no")})
    return pd.read_parquet(get_dataset_path(name, subdirectory)).rename(columns={"target": LABEL})


@dataclass(frozen=True)
class Trial:
    """One random split of a dataset, with a third of the rows held out. Selectors see only `training_rows`."""

    subdirectory: str
    dataset_name: str
    labeled_fraction: float  # The fraction of the training rows that keep their label.
    seed: int
    max_row_count: int = 12_000
    min_labeled_count: int = 120

    @cached_property
    def rows(self):
        """Up to `max_row_count` rows of the dataset, in random order."""
        table = read_dataset(self.subdirectory, self.dataset_name)
        row_order = np.random.default_rng(self.seed).permutation(len(table))
        return table.iloc[row_order[: self.max_row_count]].reset_index(drop=True)

    @cached_property
    def training_rows(self):
        """The last two thirds of `rows`, with hidden labels missing. At least `min_labeled_count` keep theirs."""
        rows = self.rows.iloc[len(self.rows) // 3 :].reset_index(drop=True)
        labeled_count = max(self.min_labeled_count, round(self.labeled_fraction * len(rows)))
        return rows.assign(**{LABEL: rows[LABEL].where(rows.index < labeled_count)})

    @property
    def test_rows(self):
        """The first third of `rows`."""
        return self.rows.iloc[: len(self.rows) // 3]

    @property
    def is_regression(self):
        """Whether the label is a regression target."""
        return self.subdirectory == "regression"

    @property
    def attribute_names(self):
        """The names of all columns except the label."""
        return [name for name in self.rows if name != LABEL]

    @property
    def selection_size(self):
        """The number of columns that each selector must choose."""
        return 4 if len(self.attribute_names) <= 30 else 8

    def is_categorical(self, column_name):
        """Return whether `column_name` has a non-numeric type."""
        return not pd.api.types.is_numeric_dtype(self.rows[column_name])

    def encode_features(self, rows, column_names):
        """Return `column_names` of `rows` as a float matrix.

        Categories become integer codes, with -1 for a missing or unseen value. Missing numbers stay NaN.
        """
        columns = []
        for name in column_names:
            if self.is_categorical(name):
                categories = pd.Index(sorted(self.training_rows[name].dropna().unique()))
                columns.append(categories.get_indexer(rows[name]))
            else:
                columns.append(rows[name])
        return np.column_stack(columns).astype(float)

    def encode_labeled_rows(self, column_names):
        """Return the feature matrix of `column_names` and the labels, for the labeled training rows."""
        rows = self.training_rows.dropna(subset=LABEL)
        return self.encode_features(rows, column_names), rows[LABEL].to_numpy()

    def encode_imputed_rows(self):
        """Return the features and labels of the labeled training rows, with medians imputed and classes as codes."""
        matrix, labels = self.encode_labeled_rows(self.attribute_names)
        features = pd.DataFrame(matrix, columns=self.attribute_names)
        if not self.is_regression:
            labels = pd.factorize(labels, sort=True)[0]
        return features.fillna(features.median()).fillna(0), labels

    def fit_forest(self, column_names):
        """Fit a random forest on `column_names` of the labeled training rows."""
        model_class = RandomForestRegressor if self.is_regression else RandomForestClassifier
        return model_class(random_state=self.seed).fit(*self.encode_labeled_rows(column_names))

    def fit_lightgbm(self, column_names):
        """Fit LightGBM on `column_names` of the labeled training rows."""
        from lightgbm import LGBMClassifier, LGBMRegressor

        model_class = LGBMRegressor if self.is_regression else LGBMClassifier
        model = model_class(importance_type="gain", random_state=self.seed, n_jobs=1, verbose=-1)
        return model.fit(*self.encode_labeled_rows(column_names))

    def select_top_columns(self, scores):
        """Return the names of the `selection_size` attributes with the highest `scores`."""
        top_indexes = np.argsort(-scores, kind="stable")[: self.selection_size]
        return [self.attribute_names[index] for index in top_indexes]

    def score_forest(self, column_names):
        """Return the held-out accuracy or R², in percent, of a random forest on `column_names`."""
        return _score_forest(astuple(self), sorted(column_names))

    def score_lightgbm(self, column_names):
        """Return the held-out ROC AUC of LightGBM on `column_names`."""
        return _score_lightgbm(astuple(self), sorted(column_names))

    def select_with_peer(self, peer_name):
        """Return the columns that `peer_name`, a key of `PEER_SELECTORS`, selects."""
        return _select_with_peer(astuple(self), peer_name)


def _select_by_forest_importance(trial):
    return trial.select_top_columns(trial.fit_forest(trial.attribute_names).feature_importances_)


def _select_by_lightgbm_gain(trial):
    return trial.select_top_columns(trial.fit_lightgbm(trial.attribute_names).feature_importances_)


def _select_by_mutual_information(trial):
    categorical_mask = np.array([trial.is_categorical(name) for name in trial.attribute_names])
    features, labels = trial.encode_imputed_rows()
    scores = mutual_info_classif(features, labels, discrete_features=categorical_mask, random_state=trial.seed)
    return trial.select_top_columns(scores)


def _select_by_mrmr(trial):
    from mrmr import mrmr_classif, mrmr_regression

    features, labels = trial.encode_imputed_rows()
    select_columns = mrmr_regression if trial.is_regression else mrmr_classif
    return select_columns(features, pd.Series(labels), K=trial.selection_size, n_jobs=1, show_progress=False)


def _select_by_relieff(trial):
    from fast_select import ReliefF

    features, labels = trial.encode_imputed_rows()
    selector = ReliefF(n_features_to_select=trial.selection_size, n_neighbors=10, backend="cpu", n_jobs=1)
    return trial.select_top_columns(selector.fit(features.to_numpy(), labels).feature_importances_)


PEER_SELECTORS = {
    "forest importance": _select_by_forest_importance,
    "LightGBM's gain": _select_by_lightgbm_gain,
    "mrmr-selection": _select_by_mrmr,
    "mutual information": _select_by_mutual_information,
    "ReliefF": _select_by_relieff,
}


# The cached functions take the fields of a trial, so that joblib does not hash the rows that the trial has cached.
@cache_on_disk
def _select_with_peer(trial_fields, peer_name):
    with warnings.catch_warnings(action="ignore"):  # Peers warn about every constant column and small class.
        return PEER_SELECTORS[peer_name](Trial(*trial_fields))


@cache_on_disk
def _score_forest(trial_fields, column_names):
    trial = Trial(*trial_fields)
    test_features = trial.encode_features(trial.test_rows, column_names)
    return 100 * trial.fit_forest(column_names).score(test_features, trial.test_rows[LABEL])


@cache_on_disk
def _score_lightgbm(trial_fields, column_names):
    trial = Trial(*trial_fields)
    test_features = trial.encode_features(trial.test_rows, column_names)
    probabilities = trial.fit_lightgbm(column_names).predict_proba(test_features)[:, 1]
    return roc_auc_score(trial.test_rows[LABEL], probabilities)
