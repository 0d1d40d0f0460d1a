"""The scikit-learn rule classifier."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from sparkred.conformance.conformer import build_read_spec
from sparkred.engine.factory import create_engine
from sparkred.errors import InputError
from sparkred.induction.domains import get_fitted_schema
from sparkred.induction.inference import RULE_INDEX_COLUMN, score_dataset
from sparkred.induction.model import RulesModel
from sparkred.induction.prediction import compute_class_probabilities, to_rule_values
from sparkred.io.dataset import collect_table
from sparkred.io.types import to_canonical_array
from sparkred.options.keywords import convert_messages_for_caller
from sparkred.options.model import RuleOptions
from sparkred.options.read import ReadOptions
from sparkred.options.runtime import RuntimeOptions
from sparkred.preprocessing.roles import assign_roles
from sparkred.sklearn.base import MIN_FIT_ROW_COUNT, ColumnSpec, TableEstimator
from sparkred.sklearn.labels import parse_fit_parameters, to_arrow_column


class RuleClassifier(ClassifierMixin, TableEstimator):
    """A classifier that is an ordered list of if-then rules. It accepts strings and missing values without encoding.

    Columns are specified by name, by glob, or by 0-based index. For every parameter, None means the default of
    `sparkred.rules`.

    Args:
        certain: Whether to learn certain rules, which only match training rows of their own class.
        max_rules: The maximum number of rules, not counting the default rule.
        max_conditions: The maximum number of conditions in a rule.
        min_support: The minimum number of rows of its class that a rule must match.
        min_confidence: The minimum fraction of a rule's matching rows that must have its class.
        class_weight: The cost of misclassifying a row of each class: `"balanced"`, or a mapping from class to weight.
            By default every cost is 1, unless the rules would then predict one class for every row.
        attributes: The only columns that the rules may test.
        ignore: The columns that the rules must not test.
        categorical: The columns to treat as categorical.
        numeric: The columns to treat as numeric.
        sample: The maximum number of rows to learn from.
        seed: The random seed.
        case: `fold` to read text that differs only by case as one category, or `keep` to keep it distinct. By default,
            a later batch's `yes` matches a fitted `Yes`, and an ambiguous code such as `aa` for `Aa` is rejected.
        threads: The number of threads.
        memory: The memory target, such as `2g`.

    Attributes:
        classes_: The sorted array of class labels.
        result_: The `RulesResult`, which `sparkred.sql` and `sparkred.predict` accept.
        n_features_in_: The number of columns of `X`.
        feature_names_in_: The column names of `X`. It is defined only if they are all strings.
    """

    _role_column_names: ClassVar[dict[str, str]] = {"label": "y", "weight": "sample_weight", "group": "groups"}

    def __init__(
        self,
        *,
        certain: bool | None = None,
        max_rules: int | None = None,
        max_conditions: int | None = None,
        min_support: int | None = None,
        min_confidence: float | None = None,
        class_weight: str | Mapping[Any, float] | None = None,
        attributes: ColumnSpec = None,
        ignore: ColumnSpec = None,
        categorical: ColumnSpec = None,
        numeric: ColumnSpec = None,
        sample: int | None = None,
        seed: int | None = None,
        case: str | None = None,
        threads: int | None = None,
        memory: str | None = None,
    ) -> None:
        self.certain = certain
        self.max_rules = max_rules
        self.max_conditions = max_conditions
        self.min_support = min_support
        self.min_confidence = min_confidence
        self.class_weight = class_weight
        self.attributes = attributes
        self.ignore = ignore
        self.categorical = categorical
        self.numeric = numeric
        self.sample = sample
        self.seed = seed
        self.case = case
        self.threads = threads
        self.memory = memory

    @convert_messages_for_caller()
    def fit(self, X: Any, y: Any, **fit_params: Any) -> Self:
        """Learn rules that predict `y` from `X`.

        Args:
            X: An array, a sparse matrix, a pandas or Polars DataFrame, or an Arrow table.
            y: The class of each row. Rows whose label is None or NaN are ignored.
            **fit_params: `sample_weight` and `groups`, each with one value per row. They work like the options
                `weight` and `group`, so a weight is a row's importance and not a repeat count.

        Returns:
            This estimator.

        Raises:
            InputError: If a parameter is invalid, or `y` has fewer than two classes.
        """
        features, labels = self._validate_inputs(X, y, reset=True, min_row_count=MIN_FIT_ROW_COUNT)
        role_values = parse_fit_parameters(features, fit_params)
        if self.certain and role_values:
            raise InputError("`sample_weight` and `groups` do not apply to certain rules. Omit them.")
        non_null_labels = np.asarray(labels.dropna().tolist())
        check_classification_targets(non_null_labels)
        options = RuleOptions(**self._build_option_values(["label", *role_values]))
        options.reject_inapplicable_options()
        with create_engine(RuntimeOptions(threads=self.threads, memory=self.memory)) as engine:
            role_columns = {
                role: to_arrow_column(values, (), engine) for role, values in {"label": labels, **role_values}.items()
            }
            dataset = self._build_dataset(features, role_columns, self._build_first_read_spec(options), engine)
            roles = replace(assign_roles(dataset, options), measured=False)  # never a regression target
            result = RulesModel.fit(dataset, roles, options, engine).result
        self.result_ = replace(result, read_options=dataset.read_options.get_non_default_values())
        self.classes_ = np.unique(non_null_labels)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Estimate the class probabilities of each row of `X`.

        They are the unweighted class fractions among the training rows that the same rule decides. If no certain rule
        matches, they are the class fractions of all training rows.

        Args:
            X: Rows with the same columns as in `fit`.

        Returns:
            An array of shape (rows, classes), with columns in the order of `classes_`.
        """
        rule_indices = self._find_deciding_rules(X)
        probabilities = [compute_class_probabilities(self.result_, name) for name in self._get_class_names()]
        return np.asarray(np.transpose(probabilities)[rule_indices])

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class of each row of `X` with the first rule that matches it.

        Under class weights, that is the class with the least expected cost, which may not be the most probable one. If
        no certain rule matches, it is the largest class.

        Args:
            X: Rows with the same columns as in `fit`.

        Returns:
            An array with one element of `classes_` for each row.
        """
        rule_indices = self._find_deciding_rules(X)
        class_names = self._get_class_names()
        largest_class = max(class_names, key=lambda name: self.result_.classes.get(name, 0))
        rule_classes = [largest_class if rule.label is None else str(rule.label) for rule in self.result_.all_rules]
        class_indices = np.array([class_names.index(name) for name in rule_classes])
        return np.asarray(self.classes_[class_indices[rule_indices]])

    @convert_messages_for_caller()
    def _find_deciding_rules(self, X: Any) -> np.ndarray:
        """Return, for each row of `X`, the index in `result_.all_rules` of the first rule that matches it."""
        check_is_fitted(self)
        features, _ = self._validate_inputs(X, None, reset=False, min_row_count=1)
        options = replace(ReadOptions.from_stored(self.result_.read_options, {}), case=self.case)
        schema = get_fitted_schema(self.result_)
        untested_columns = [name for name in self._get_input_column_names() if name not in schema]
        read_spec = build_read_spec(schema, options, unvalidated_columns=untested_columns)
        with create_engine(RuntimeOptions(threads=self.threads, memory=self.memory)) as engine:
            dataset = self._build_dataset(features, {}, read_spec, engine)
            scored_rows = score_dataset(dataset, self.result_, options, engine)
            return np.array(collect_table(scored_rows.rule_indices, [RULE_INDEX_COLUMN])[0])

    def _get_class_names(self) -> list[str]:
        """Return the key in `result_.classes` of each of `classes_`."""
        return [str(value) for value in to_rule_values(to_canonical_array(pa.array(self.classes_.tolist())))]
