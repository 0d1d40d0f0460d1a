"""The models that `evaluate` fits.

These are the WIDAR paper's three classifiers (k-NN, unpruned CART and naive Bayes), a random forest, histogram gradient
boosting, and sparkred's own rule list. For a regression target, ridge regression ("linear") replaces naive Bayes.
Throughout this module, a `class_count` of 0 means a regression target.
"""

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np
from scipy.special import softmax
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import Ridge
from sklearn.naive_bayes import CategoricalNB, GaussianNB
from sklearn.neighbors import NearestNeighbors
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from threadpoolctl import ThreadpoolController

from sparkred.evaluation.features import EncodedFeatures, encode_features
from sparkred.evaluation.sampling import SampledRows
from sparkred.induction.class_weights import compute_class_weights
from sparkred.induction.conditions import EncodedRule, infer_numeric_scale, match_conditions
from sparkred.induction.learner import learn_rule_list
from sparkred.induction.training_sample import TrainingSample
from sparkred.options.base import NameList
from sparkred.options.model import RuleConstraints

NEIGHBOR_COUNT = 5
FOREST_TREE_COUNT = 100
BOOSTING_ROUND_COUNT = 70
# This fraction of the largest variance is added to each, so that a class that is constant in a column is no spike.
VARIANCE_SMOOTHING = 0.01
MAX_BOOSTING_CLASSES = 10  # boosting grows one tree per class in each round
MAX_RULE_LIST_CLASSES = 100
MAX_PRIMARY_BOOSTING_CLASSES = 3
MAX_LEAF_VALUES = 500_000  # bounds the memory of a tree, which stores one number per leaf and class

_THREADPOOL_CONTROLLER = ThreadpoolController()


class Predictions(NamedTuple):
    """One model's predictions for the held-out rows of one fold."""

    labels: np.ndarray  # [row], class indices, or values for a regression target
    probabilities: np.ndarray | None = None  # [row, class], or None for a regression target
    is_auto_balanced: bool = False  # whether rules fell back to balanced class weights


def list_model_names(class_count: int) -> list[str]:
    """Return the names of the models that are fitted for a label with `class_count` classes."""
    model_names = ["k-NN", "CART", "naive Bayes" if class_count else "linear", "forest"]
    if class_count <= MAX_BOOSTING_CLASSES:
        model_names.append("boosting")
    if 0 < class_count <= MAX_RULE_LIST_CLASSES:
        model_names.append("rules")
    return model_names


def choose_primary_model(class_count: int) -> str:
    """Return an accurate model that is fast enough, for `class_count` classes, to fit at each point of the curve."""
    return "boosting" if class_count <= MAX_PRIMARY_BOOSTING_CLASSES else "forest"


@contextmanager
def pin_global_settings() -> Iterator[None]:
    """Fix the process-wide thread limits and warning filters while several threads call `fit_predict_models`.

    Otherwise each thread would restore these settings while the others still depend on them.
    """
    with _THREADPOOL_CONTROLLER.limit(limits=1), warnings.catch_warnings(record=True):
        # scikit-learn briefly clears the filters, and warns if another thread sees that. Recording hides that warning.
        warnings.filterwarnings("ignore", "`sklearn.utils.parallel.delayed` should be used")
        warnings.filterwarnings("ignore", "The number of unique classes")  # profiling has validated the label
        yield


def _fit_predict_knn(features: EncodedFeatures, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Predict each test row as the weighted mean of its nearest training rows' `targets` (values or one-hot rows)."""
    training_matrix, test_matrix = np.split(features.design_matrix, [features.training_row_count])
    neighbor_search = NearestNeighbors(n_neighbors=min(NEIGHBOR_COUNT, len(training_matrix)), algorithm="brute")
    neighbor_indices = neighbor_search.fit(training_matrix).kneighbors(test_matrix, return_distance=False)
    neighbor_weights = weights[neighbor_indices]
    normalized_weights = neighbor_weights / neighbor_weights.sum(1, keepdims=True)
    return np.asarray(np.einsum("rn,rn...->r...", normalized_weights, targets[neighbor_indices]))


def _fit_predict_naive_bayes(features: EncodedFeatures, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Predict class probabilities by naive Bayes: Gaussian for numeric features, and categorical for the others."""
    training_row_count = features.training_row_count
    log_priors = np.log(np.bincount(labels, weights) / weights.sum())
    log_joint = np.tile(log_priors, (features.test_row_count, 1))
    for estimator, matrix in [
        (GaussianNB(var_smoothing=VARIANCE_SMOOTHING), features.numeric_values),
        (CategoricalNB(), features.category_codes),
    ]:
        if matrix.shape[1]:
            estimator.fit(matrix[:training_row_count], labels, weights)
            # Each estimator includes the prior, which must count only once.
            log_joint += estimator.predict_joint_log_proba(matrix[training_row_count:]) - log_priors
    return np.asarray(softmax(log_joint, 1))


def _predict_classes(sample_probabilities: np.ndarray, class_weights: np.ndarray, training: SampledRows) -> Predictions:
    """Adjust a model's probabilities to the class frequencies of the whole table, and predict the class of least cost.

    `sample_probabilities` [row, class] and `class_weights` [class] have only the classes that occur in `training`.
    """
    training_classes, labels = np.unique(training.labels, return_inverse=True)
    # Bayes' rule undoes the oversampling of rare classes.
    prior_ratios = np.bincount(labels, training.population_weights) / np.bincount(labels, training.weights)
    odds = sample_probabilities * prior_ratios
    probabilities = np.zeros((len(odds), training.class_count))
    probabilities[:, training_classes] = odds / odds.sum(1, keepdims=True)
    return Predictions(training_classes[(odds * class_weights).argmax(1)], probabilities)


def _find_first_matching_rules(rules: Sequence[EncodedRule], values: np.ndarray) -> np.ndarray:
    """Return the index of the first of `rules` that each row of `values` [column, row] matches."""
    return np.asarray(np.argmax([match_conditions(rule.conditions, values) for rule in rules], 0))


def _fit_predict_rule_list(
    training: SampledRows,
    test: SampledRows,
    column_names: Sequence[str],
    constraints: RuleConstraints,
    class_weight: NameList,
) -> Predictions:
    """Learn a rule list on `training`, and predict the rows of `test`.

    A test row gets the class distribution of the training rows that have the same first matching rule, smoothed with
    one pseudo-row of the overall distribution.
    """
    training_values = np.array([training.values_by_name[name] for name in column_names])
    test_values = np.array([test.values_by_name[name] for name in column_names])
    scales = [
        infer_numeric_scale(column) if name in training.numeric_attributes else None
        for name, column in zip(column_names, training_values, strict=True)
    ]
    training_classes, labels = np.unique(training.labels, return_inverse=True)
    weights = training.weights / training.weights.mean()
    sample = TrainingSample(
        columns=training_values,
        scales=scales,
        labels=labels,
        class_sizes=np.bincount(labels, training.population_weights / training.weights),
        row_weights=weights,
        group_ids=np.unique(training.group_ids, return_inverse=True)[1],
    )
    class_names = [training.class_names[index] for index in training_classes]
    learned_list = learn_rule_list(sample, class_names, class_weight, constraints)
    default_rule = EncodedRule([], 0)
    rules = [*cast(list[EncodedRule], learned_list.rules), default_rule]
    class_totals_by_rule = np.tile(np.bincount(labels, weights) / len(labels), (len(rules), 1))
    np.add.at(class_totals_by_rule, (_find_first_matching_rules(rules, training_values), labels), weights)
    probabilities_by_rule = class_totals_by_rule / class_totals_by_rule.sum(1, keepdims=True)
    probabilities = probabilities_by_rule[_find_first_matching_rules(rules, test_values)]
    predictions = _predict_classes(probabilities, learned_list.class_weights, training)
    return predictions._replace(is_auto_balanced=learned_list.is_auto_balanced)


def _create_estimator(model_name: str, features: EncodedFeatures, class_count: int, seed: int) -> Any:
    """Return the unfitted scikit-learn estimator for "boosting", "linear", "CART" or "forest"."""
    row_count = features.training_row_count
    if model_name == "boosting":
        boosting_class = HistGradientBoostingClassifier if class_count else HistGradientBoostingRegressor
        return boosting_class(
            learning_rate=0.15,
            max_iter=BOOSTING_ROUND_COUNT,
            max_leaf_nodes=int(np.clip(np.sqrt(row_count) / 3, 6, 24)),
            min_samples_leaf=int(np.clip(row_count // 40, 1, 20)),
            l2_regularization=1.0,
            max_bins=63,
            early_stopping=False,  # its validation split would ignore groups and times
            random_state=seed,
        )
    if model_name == "linear":
        return Ridge(alpha=0.1)
    max_leaf_nodes = MAX_LEAF_VALUES // class_count if class_count * row_count > MAX_LEAF_VALUES else None
    tree_parameters = {"random_state": seed, "max_leaf_nodes": max_leaf_nodes}
    if model_name == "CART":
        tree_class = DecisionTreeClassifier if class_count else DecisionTreeRegressor
        return tree_class(**tree_parameters)
    if class_count:
        return RandomForestClassifier(FOREST_TREE_COUNT, **tree_parameters)
    return RandomForestRegressor(FOREST_TREE_COUNT, max_features=1 / 3, min_samples_leaf=3, **tree_parameters)


def _fit_predict_model(
    model_name: str, features: EncodedFeatures, labels: np.ndarray, weights: np.ndarray, class_count: int, seed: int
) -> np.ndarray:
    """Fit `model_name`, and predict the test rows of `features`. All `class_count` classes must occur in `labels`."""
    targets = np.eye(class_count, dtype=bool)[labels] if class_count else labels
    feature_count = features.numeric_values.shape[1] + features.category_codes.shape[1]
    if class_count == 1 or feature_count == 0:  # There is nothing to learn, so predict the mean.
        return np.array([np.average(targets, 0, weights)] * features.test_row_count)
    if model_name == "k-NN":
        return _fit_predict_knn(features, targets, weights)
    if model_name == "naive Bayes":
        return _fit_predict_naive_bayes(features, labels, weights)
    training_matrix, test_matrix = np.split(features.design_matrix, [features.training_row_count])
    estimator = _create_estimator(model_name, features, class_count, seed)
    estimator.fit(training_matrix, labels, weights if np.ptp(weights) else None)
    return np.asarray(estimator.predict_proba(test_matrix) if class_count else estimator.predict(test_matrix), float)


def _resolve_class_weights(class_weight: NameList, training: SampledRows) -> np.ndarray:
    """Return the weight that the option `class_weight` gives to each class that occurs in `training`."""
    class_fractions = zip(training.class_names, training.class_fractions.tolist(), strict=True)
    class_totals = {name: fraction for name, fraction in class_fractions if fraction}
    return np.array(list(compute_class_weights(class_weight, class_totals).values()))


def fit_predict_models(
    training: SampledRows,
    test: SampledRows,
    columns: Collection[str],
    seed: int,
    model_names: Sequence[str],
    constraints: RuleConstraints | None = None,
    class_weight: NameList = (),
) -> Iterator[Predictions]:
    """Fit each of `model_names` on `columns` of the labeled `training` rows, and yield its predictions for `test`.

    `constraints` apply to the rule list. `class_weight` determines the class that each model predicts from its
    probabilities, and the rule list is also learned with it.
    """
    # Rows are sorted by class, so without shuffling k-NN would break every distance tie toward the first classes.
    training = training.take_rows(np.random.default_rng(seed).permutation(np.flatnonzero(training.labeled_mask)))
    column_names = [name for name in training.attribute_names if name in columns]
    features = encode_features(training, test, column_names)
    weights = training.weights / training.weights.mean()
    if training.class_count:
        training_classes, labels = np.unique(training.labels, return_inverse=True)
        class_weights = _resolve_class_weights(class_weight, training)
    else:  # Standardize the target, because the trees treat a very small variance as zero.
        target_mean = training.labels.mean()
        target_scale = training.labels.std() or 1
        training_classes = np.arange(0)
        labels = (training.labels - target_mean) / target_scale

    for model_name in model_names:
        if model_name == "rules" and column_names and len(training_classes) > 1:
            yield _fit_predict_rule_list(training, test, column_names, constraints or RuleConstraints(), class_weight)
            continue
        with _THREADPOOL_CONTROLLER.limit(limits=1):  # OpenMP's limit is per thread, and k-NN's ties depend on it
            outputs = _fit_predict_model(model_name, features, labels, weights, len(training_classes), seed)
        if training.class_count:
            yield _predict_classes(outputs, class_weights, training)
        else:
            yield Predictions(target_mean + target_scale * outputs)
