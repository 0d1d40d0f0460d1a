"""The public function `evaluate`."""

from dataclasses import replace
from typing import Any

from sparkred.api.context import open_context, require_optional_packages
from sparkred.api.dispatch import define_public_function, run_command
from sparkred.engine.base import Engine
from sparkred.io.dataset import Dataset
from sparkred.io.read_spec import ReadSpec
from sparkred.io.reader import open_with_spec
from sparkred.model.costs import read_costs
from sparkred.options.base import CostsInput, NameList, PathOrUri, WeightMapping
from sparkred.options.commands import EvaluateCommand, InMemoryInput
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.results.evaluate import EvaluateResult


@define_public_function(EvaluateCommand)
def evaluate(
    data: PathOrUri | InMemoryInput,
    *,
    label: str | None = None,
    unlabelled: bool | None = None,
    id: str | NameList | None = None,
    group: str | None = None,
    weight: str | None = None,
    ignore: NameList = (),
    categorical: NameList = (),
    numeric: NameList | None = None,
    keep: NameList = (),
    scaling: str = "robust",
    delta: float | None = None,
    lambda_: float = 0.6,
    precision: float = 0.0,
    metric: str = "chebyshev",
    method: str | None = None,
    search: str = "auto",
    coverage: float = 1.0,
    seed: int = 0,
    costs: CostsInput | None = None,
    budget: float | None = None,
    max_rules: int | None = None,
    max_conditions: int | None = None,
    min_support: int = 1,
    min_confidence: float = 0.0,
    class_weight: NameList | WeightMapping = (),
    top: int | None = None,
    attributes: NameList | None = None,
    time: str | None = None,
    test: PathOrUri | InMemoryInput | None = None,
    folds: int = 5,
    max_rows: int = 10000,
    format: str | None = None,
    delimiter: str | None = None,
    quote: str | None = None,
    encoding: str | None = None,
    no_header: bool = False,
    header: bool = False,
    skip_rows: int = 0,
    header_rows: int | None = None,
    sheet: str | int | None = None,
    missing: NameList | None = None,
    case: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    date_format: str | None = None,
    master: str | None = None,
    spark: Any = None,
    threads: int | None = None,
    memory: str | None = None,
    work_dir: PathOrUri | None = None,
) -> EvaluateResult:
    """Compare models trained on the columns that `method` selects from `data` with models trained on all columns.

    The models are scored on held-out rows that neither the method nor the models saw. The rows are held out in folds
    that keep each `group` together, or by `time`, or they are the rows of `test`. `weight` applies to the method, the
    models and the scores. `class_weight` sets the class that each model predicts from its probabilities, and only the
    rules are also learned with it. With `master`, Spark reads and samples the table, and the driver does the rest. The
    result does not depend on row or column order, threads or engine.

    With `costs`, the result's `tradeoff` also has the scores of cheaper lists: those of `select` under up to four
    lower budgets, each selected again in every training fold, or the prefixes of a reduct.

    Models: k-NN has 5 neighbors, and two different categories are as far apart as the ends of a numeric range. CART is
    unpruned. Naive Bayes is Gaussian for numbers, with 1% of the largest variance added to each, and categorical
    otherwise; `linear`, a ridge regression, replaces it for a regression target. The forest has 100 trees. Boosting is
    70 rounds of histogram gradient boosting with 6 to 24 leaves, for up to 10 classes or a regression target. `rules`
    is sparkred's rule learner, for up to 100 classes, and honors limits such as `max_rules`. Only the main model is
    fitted on prefixes of each fold's list, at up to eight sizes.

    Preprocessing is fitted in each fold. A number is centered on its median, divided by the range between its 1st and
    99th percentiles, and passed through arcsinh. A missing number becomes the median, plus an indicator. A missing
    category is a category. The 40 most frequent categories are kept, and the rest share one code.

    Splits: equal rows are separate cases if the columns allow so few distinct rows that equal ones are expected, as in
    `select`. Under `time` and `test`, if more than one fold's fraction of the training rows would be dropped for
    sharing a group or a duplicate, each fold holds out only its fraction of the groups. When rows are sampled, a rare
    class gets up to half of an equal share, and scores and probabilities are reweighted to the table's frequencies.

    Statistics: a group, or a row with its duplicates, is one case in a standard error. Differences are paired by row,
    so they are often more precise than either score. A shorter list does as well as all columns if it, and each longer
    one on the curve, loses at most one standard error.

    Returns:
        An `EvaluateResult`, with the columns `chosen` in each fold, the `scores` of each model, and the `metrics` by
        class of the main model.

    Raises:
        InputError: An option or a table is invalid, `label` is omitted, or scikit-learn is not installed.
        StorageError: A file cannot be read.

    Examples:
        >>> import sparkred
        >>> table = {"noise": [n % 7 for n in range(100)], "side": ["l", "r"] * 50, "y": ["no", "yes"] * 50}
        >>> sparkred.evaluate(table, label="y", top=1, folds=2).chosen
        [['side'], ['side']]
    """
    return run_command(EvaluateCommand, _run_evaluate, locals())


def _run_evaluate(command: EvaluateCommand) -> EvaluateResult:
    require_optional_packages("evaluate", "sklearn", {"sklearn": "scikit-learn"})
    from sparkred.evaluation.cross_validation import cross_validate
    from sparkred.evaluation.sampling import draw_evaluation_sample

    with open_context(command, command.data, command.test) as context:
        dataset, roles = context.open_input(command, command.time)
        costs = read_costs(command.costs, dataset.schema.names, context.engine, dataset.read_options)
        test_dataset = None if command.test is None else _open_test_dataset(command, dataset, roles, context.engine)
        sample = draw_evaluation_sample(dataset, roles, test_dataset, command, context.engine)
    result = cross_validate(sample, replace(command, costs=costs))
    return replace(result, seconds=context.measure_timings(result.seconds.search))


def _open_test_dataset(
    command: EvaluateCommand, training_dataset: Dataset, roles: ColumnRoles, engine: Engine
) -> Dataset:
    """Open `command.test` with the column `roles`, types, units and read options of `training_dataset`."""
    read_spec = ReadSpec(
        training_dataset.read_options,
        id_columns=[name for name in (roles.id, roles.group) if name is not None],
        label_column=roles.label,
        categorical_columns=[name for name, type_name in roles.forced.items() if type_name == "categorical"],
        numeric_columns=[name for name, type_name in roles.forced.items() if type_name == "numeric"],
        unvalidated_columns=list(roles.left_out),
        expected_schema=training_dataset.project_schema(roles.required_columns),
        units=training_dataset.units,
    )
    return open_with_spec(command.test, read_spec, engine)
