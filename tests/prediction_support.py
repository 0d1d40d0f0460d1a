"""Columns whose names and values are hard to score, for the tests of `predict` and `sql`."""

import datetime
import decimal

import pyarrow as pa

import sparkred

OUTCOME_COLUMNS = ["prediction", "rule", "confidence", "probability"]
STRINGS_TO_ESCAPE = [
    "O'Neil",
    'say "hi"',
    "back\\slash\\",
    "${env:HOME}",
    "two\nlines",
    "'; DROP TABLE t; --",
    "é\0",
    "",
    "`",
]
NOON = datetime.datetime(2024, 3, 1, 12)
# The data type and the values of each column, by name. Both names and values are hard to express in SQL.
EDGE_CASE_COLUMNS = {
    "it's \"a` \\ name": (pa.string(), [*STRINGS_TO_ESCAPE, "N/K", " n/k", None]),
    "select": (pa.float64(), [-1e-9, 0.1, 0.3, 1e20, float("inf"), float("nan"), -999.0, None]),
    "a.b": (pa.float32(), [0.1, 0.2, 0.25, 0.7, 3e7, float("nan")]),
    "whole": (pa.int64(), [-5, 0, 7, 2**40, -999, None]),
    "code": (pa.int64(), [2**60, 2**60 + 1, None]),
    "two": (pa.float64(), [0.1, float("inf")]),
    "money": (pa.decimal128(9, 2), [*map(decimal.Decimal, ["0.35", "0.36", "19.99"]), None]),
    "flag": (pa.bool_(), [True, False, None]),
    "day": (pa.date32(), [datetime.date(1960, 5, 1), NOON.date(), datetime.date(2024, 3, 2), None]),
    "holiday": (pa.date32(), [NOON.date(), datetime.date(2024, 3, 2)]),
    "when": (pa.timestamp("us"), [NOON + datetime.timedelta(seconds=offset) for offset in (0, 0.5, 100, 9000, 10**6)]),
    "instant": (pa.timestamp("us", "UTC"), [*(NOON + datetime.timedelta(hours=offset) for offset in (0, 1, 90)), None]),
    "wait": (pa.duration("us"), [*(datetime.timedelta(seconds=seconds) for seconds in (-5, 20, 4000, 10**6)), None]),
}


def make_edge_case_tables(column_name):
    """Return a training table and a test table for the column `column_name` of `EDGE_CASE_COLUMNS`.

    Each value has a separate class, so each needs a condition. The test table has the training rows, one more row with
    an unseen string or a null, and a `row_index` column.
    """
    data_type, values = EDGE_CASE_COLUMNS[column_name]
    value_indices = [index for index in range(len(values)) for _ in range(12)]
    column = pa.array([values[index] for index in value_indices], data_type)
    labels = [f"c'{index}\\" for index in value_indices]
    training_table = pa.table({column_name: column, "y": labels})
    unseen_value = "new" if data_type == pa.string() else None
    unseen_row = pa.table({column_name: pa.array([unseen_value], data_type), "y": ["?"]})
    test_table = pa.concat_tables([training_table, unseen_row])
    return training_table, test_table.append_column("row_index", [range(len(test_table))])


def fit_and_predict_edge_cases(column_name, certain):
    """Learn rules on the edge case column `column_name`, and check their reported accuracy unless they are `certain`.

    Return the result, the test table, and the tuple of `OUTCOME_COLUMNS` that `predict` computes for each test row.
    """
    training_table, test_table = make_edge_case_tables(column_name)
    result = sparkred.rules(
        training_table, label="y", attributes=[column_name], missing=["-999", "n/k"], certain=certain
    )
    predictions = sparkred.predict(test_table, result.to_dict())
    if not certain:
        assert result.accuracy > 0.6
        true_labels = training_table["y"].to_pylist()
        predicted_labels = predictions["prediction"][: len(true_labels)].to_pylist()
        correct_count = sum(predicted == true for predicted, true in zip(predicted_labels, true_labels, strict=True))
        assert correct_count == round(result.accuracy * len(true_labels))
    outcomes = [tuple(row.values()) for row in predictions.select(OUTCOME_COLUMNS).to_pylist()]
    return result, test_table, outcomes
