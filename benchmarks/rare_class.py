"""Compare short rule lists with class-weighted decision trees on tables with two classes, one of them rare."""

import logging

import numpy as np
import pandas as pd
from common import get_dataset_path, list_dataset_paths
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeClassifier

import sparkred

MAX_RULES = 12  # with the default rule, as many segments as the tree has leaves
SEEDS = (0, 1, 2)
MISSED_FAILURE_COST = 50  # in false alarms, as the publishers of aps-trucks specify
# The class that is scored against all others, by public dataset. In the imbalanced datasets it is `pos`.
POSITIVE_CLASSES = {
    "adult": ">50K",
    "cylinder-bands": "band",
    "diabetes-130": "<30",
    "house-votes": "republican",
    "kr-vs-kp": "nowin",
    "madelon": "1",
    "mushroom": "p",
    "musk2": "1",
    "sick": "sick",
}


def iter_splits(path):
    """Yield stratified training and test rows of the table at `path` for each seed. Its `class` becomes a boolean."""
    frame = pd.read_parquet(path)
    frame["class"] = frame["class"].astype(str) == POSITIVE_CLASSES.get(path.stem, "pos")
    for seed in SEEDS:
        yield train_test_split(frame, test_size=1 / 3, random_state=seed, stratify=frame["class"])


def predict_with_rules(training_rows, test_rows, class_weight):
    """Return the predicted class of each of `test_rows`, and its probability of the positive class."""
    result = sparkred.rules(training_rows, label="class", max_rules=MAX_RULES, class_weight=class_weight, threads=1)
    predictions = sparkred.predict(test_rows, result, probability="True", prefix="_", threads=1)
    return np.asarray(predictions["_prediction"]), np.asarray(predictions["_probability"])


def predict_with_tree(training_rows, test_rows, class_weight):
    """Return what `predict_with_rules` does, for a scikit-learn tree on one-hot categories."""
    features = pd.get_dummies(pd.concat([training_rows, test_rows]).drop(columns="class"))
    training_matrix, test_matrix = np.split(features.to_numpy("float32", na_value=np.nan), [len(training_rows)])
    tree = DecisionTreeClassifier(max_leaf_nodes=MAX_RULES + 1, class_weight=class_weight, random_state=0)
    tree.fit(training_matrix, training_rows["class"])
    return tree.predict(test_matrix), tree.predict_proba(test_matrix)[:, 1]


def compare_ranking():
    """Yield the mean held-out ROC AUC of the rules and of the tree on each table, and then over all tables."""
    models = {
        "default AUC": (predict_with_rules, None),
        "balanced AUC": (predict_with_rules, "balanced"),
        "tree AUC": (predict_with_tree, "balanced"),
    }
    records = []
    for path in [*list_dataset_paths("imbalanced"), *map(get_dataset_path, POSITIVE_CLASSES)]:
        record = dict.fromkeys(models, 0.0)
        for training_rows, test_rows in iter_splits(path):
            for name, (predict_rows, class_weight) in models.items():
                _, probabilities = predict_rows(training_rows, test_rows, class_weight)
                record[name] += roc_auc_score(test_rows["class"], probabilities) / len(SEEDS)
        records.append(record)
        yield {"table": path.stem} | record
    yield {"table": "mean"} | pd.DataFrame(records).mean().to_dict()


def compare_costs():
    """Yield the mean held-out cost of the rules and of the tree on aps-trucks, with its costs as class weights."""
    models = {"rules cost": predict_with_rules, "tree cost": predict_with_tree}
    record = dict.fromkeys(models, 0.0)
    for training_rows, test_rows in iter_splits(get_dataset_path("aps-trucks", "imbalanced")):
        labels = test_rows["class"].to_numpy()
        error_costs = np.where(labels, MISSED_FAILURE_COST, 1)
        for name, predict_rows in models.items():
            predictions, _ = predict_rows(training_rows, test_rows, {True: MISSED_FAILURE_COST, False: 1})
            record[name] += float(error_costs[predictions != labels].sum()) / len(SEEDS)
    yield {"table": f"aps-trucks at {MISSED_FAILURE_COST}:1"} | record


def measure_rare_class():
    """Yield the records of both comparisons."""
    logging.disable(logging.WARNING)
    yield from compare_ranking()
    yield from compare_costs()
