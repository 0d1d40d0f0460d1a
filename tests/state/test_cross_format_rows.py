"""An update matches ids and values to the stored rows regardless of the input format, or rejects the batch."""

import csv
import json
import random
import shutil
import uuid
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import permutations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fixtures.make_value_states import FORMAT_1_DIRECTORY, OPTIONS_BY_INPUT_TYPE, write_table_file
from reader_support import FAULT_FIXTURES_DIRECTORY, capture_input_error, write_input_file
from state_support import read_all_files, read_live_rows

import sparkred
from sparkred.errors import InputError


@pytest.fixture
def create_reduct_state(tmp_path):
    """A function that runs `sparkred.reduce` on `data`, stores the state in `tmp_path / name` and returns that path."""

    def reduce_into_state(data, name="state", **options):
        default_options = {"id": "id", "label": "label", "method": "widar"}
        sparkred.reduce(data, state=tmp_path / name, **(default_options | options))
        return tmp_path / name

    return reduce_into_state


def get_nonzero_counts(result):
    """Return the inserted, replaced, unchanged and deleted row counts of an update result, omitting zeros."""
    counts = {name: getattr(result, name) for name in ("inserted", "replaced", "unchanged", "deleted")}
    return {name: count for name, count in counts.items() if count}


def update_and_count_rows(state_path, add=None, **keywords):
    """Run `sparkred.update`, and return its nonzero inserted, replaced, unchanged and deleted row counts."""
    return get_nonzero_counts(sparkred.update(state_path, add, **keywords))


def make_two_row_table(**column_overrides):
    """Return two rows with the columns id, a and label. `column_overrides` replace or add columns."""
    return pa.table({"id": [1, 2], "a": ["x", "y"], "label": ["yes", "no"]} | column_overrides)


def test_csv_ids_that_look_like_floats_are_compared_as_strings(create_reduct_state):
    state_path = create_reduct_state(FAULT_FIXTURES_DIRECTORY / "ids.csv")
    result = sparkred.update(state_path, delete=FAULT_FIXTURES_DIRECTORY / "ids-delete.csv")
    assert (get_nonzero_counts(result), result.unknown_ids) == ({}, ["7.10"])
    assert update_and_count_rows(state_path, FAULT_FIXTURES_DIRECTORY / "ids-add.csv") == {"inserted": 1}
    assert set(read_live_rows(state_path)) == {"7.1", "7.2", "7.3", "7.4", "7.10"}


def test_json_number_ids_keep_trailing_zeros(create_reduct_state, tmp_path):
    json_lines = '{"id": 7.1, "a": 1, "label": "x"}\n{"id": 7.10, "a": 2, "label": "y"}\n'
    state_path = create_reduct_state(write_input_file(tmp_path, json_lines, "table.jsonl"))
    assert set(read_live_rows(state_path)) == {"7.1", "7.10"}


def test_apply_copies_ids_in_exponent_notation_verbatim(tmp_path):
    result = sparkred.reduce(FAULT_FIXTURES_DIRECTORY / "ids-exp.csv", id="id", label="label")
    sparkred.apply(FAULT_FIXTURES_DIRECTORY / "ids-exp.csv", result, output=tmp_path / "out.jsonl")
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["id"] for line in lines] == ["12E3", "45E7", "31E999"]


def test_integer_ids_match_only_plain_decimal_notation(create_reduct_state, tmp_path):
    state_path = create_reduct_state(make_two_row_table(id=[31, 12000]))
    for invalid_id in ("0x1F", "12E3", "031", "31.000000000000000001"):
        delete_path = write_input_file(tmp_path, f"id\n{invalid_id}\n")
        assert repr(invalid_id) in capture_input_error(sparkred.update, state_path, delete=delete_path)
    assert update_and_count_rows(state_path, delete=write_input_file(tmp_path, "id\n31.0\n")) == {"deleted": 1}


@pytest.mark.parametrize(
    "ids",
    [
        pa.array([Decimal(10**17), Decimal(10**17 + 1)], pa.decimal128(38, 10)),
        pa.array([1_700_000_000_000_000_000, 1_700_000_000_000_000_001], pa.timestamp("ns")),
        pa.array([1_700_000_000_000_000_000, 1_700_000_000_000_000_001], pa.timestamp("ns", "Asia/Tokyo")),
        pa.array(["A1", "A1 "]),
    ],
    ids=["decimal", "nanoseconds", "zoned", "padded"],
)
def test_ids_differing_only_in_last_digit_or_padding_stay_distinct(create_reduct_state, tmp_path, ids):
    table = make_two_row_table(id=ids)
    state_path = create_reduct_state(table)
    assert update_and_count_rows(state_path, table) == {"unchanged": 2}
    assert json.dumps(sparkred.reduce(table, id="id", label="label").to_dict())
    sparkred.report(state_path, tmp_path / "report.html")
    assert update_and_count_rows(state_path, delete=table[1:]) == {"deleted": 1}
    assert [row["a"] for row in read_live_rows(state_path).values()] == ["x"]


def test_padded_and_nfd_strings_match_between_dataframe_and_csv(create_reduct_state, tmp_path):
    frame = make_two_row_table(id=["A1  ", "Zu\u0308rich"], a=["x  ", "e\u0301"]).to_pandas()
    csv_path = tmp_path / "table.csv"
    frame.to_csv(csv_path, index=False)
    assert update_and_count_rows(create_reduct_state(frame), csv_path) == {"unchanged": 2}
    assert update_and_count_rows(create_reduct_state(csv_path, "from-csv"), frame) == {"unchanged": 2}


def test_update_rejects_id_that_is_ambiguous_after_normalization(create_reduct_state, tmp_path):
    padded_state_path = create_reduct_state(make_two_row_table(id=["A1", "A1 "]))
    delete_path = write_input_file(tmp_path, "id\nA1 \n")
    message = capture_input_error(sparkred.update, padded_state_path, delete=delete_path)
    assert "cannot distinguish those values" in message

    state_path = create_reduct_state(make_two_row_table(id=["7", "A1"]), "unpadded")
    for id_variant in ("7.0", "A1 ", "\uff211"):  # U+FF21 is a fullwidth A
        batch = make_two_row_table(id=[id_variant, "B"])
        assert "case='keep'" in capture_input_error(sparkred.update, state_path, batch)
    assert update_and_count_rows(state_path, make_two_row_table(id=["A1 ", "a1"]), case="keep") == {"inserted": 2}


def test_uuid_column_and_named_pandas_range_index_are_valid_ids(create_reduct_state, tmp_path):
    ids = [uuid.UUID(int=7), uuid.UUID(int=2**127)]
    frame = make_two_row_table().to_pandas().assign(id=ids)
    state_path = create_reduct_state(frame)
    assert set(read_live_rows(state_path)) == set(map(str, ids))
    if hasattr(pa, "uuid"):
        uuid_path = tmp_path / "uuid.parquet"
        pq.write_table(make_two_row_table(id=pa.array([id.bytes for id in ids], pa.uuid())), uuid_path)
        assert update_and_count_rows(state_path, uuid_path) == {"unchanged": 2}

    range_index_path = tmp_path / "range_index.parquet"
    frame.drop(columns="id").set_axis(pd.RangeIndex(10, 14, 2, name="id")).to_parquet(range_index_path)
    rows = read_live_rows(create_reduct_state(range_index_path, "from-range-index"))
    assert {id: row["a"] for id, row in rows.items()} == {10: "x", 12: "y"}


def test_decimal_and_float32_values_match_their_csv_representation(create_reduct_state, tmp_path):
    table = make_two_row_table(
        price=pa.array([Decimal("0.35"), Decimal("0.70")], pa.decimal128(9, 2)),
        level=pa.array([0.1, 123456792.0], pa.float32()),
        flag=pa.array([0.1, 0.2], pa.float32()),
    )
    csv_text = "id,a,label,price,level,flag\n1,x,yes,0.35,0.1,0.1\n2,y,no,0.70,123456790.0,0.2\n"
    csv_path = write_input_file(tmp_path, csv_text)
    state_path = create_reduct_state(table)
    assert read_live_rows(state_path)[1]["price"] == 0.35
    assert update_and_count_rows(state_path, csv_path) == {"unchanged": 2}
    assert update_and_count_rows(create_reduct_state(csv_path, "from-csv"), table) == {"unchanged": 2}

    # The 0.1 of a new CSV row must equal the stored float32 0.1, and not become a third value of "flag".
    result = sparkred.update(state_path, write_input_file(tmp_path, csv_text.replace("\n1,", "\n3,")))
    assert (result.inserted, result.refitted) == (1, None)
    assert len({row["flag"] for row in read_live_rows(state_path).values()}) == 2


def test_float64_change_below_float32_precision_replaces_row(create_reduct_state):
    state_path = create_reduct_state(make_two_row_table(total=[123456792.0, 0.5]))
    batch = make_two_row_table(total=[123456790.0, 0.5])
    assert update_and_count_rows(state_path, batch) == {"replaced": 1, "unchanged": 1}


def test_update_requires_missing_option_if_na_is_null_in_only_one_format(create_reduct_state, tmp_path):
    table = make_two_row_table(a=["NA", "other"])
    csv_text = "id,a,label\n1,NA,yes\n2,other,no\n"
    csv_path = write_input_file(tmp_path, csv_text)
    arrow_state_path = create_reduct_state(table)
    assert "missing='a='" in capture_input_error(sparkred.update, arrow_state_path, csv_path)
    assert update_and_count_rows(arrow_state_path, csv_path, missing="a=") == {"unchanged": 2}

    initial_path = write_input_file(tmp_path, csv_text + "3,third,yes\n", "first.csv")
    csv_state_path = create_reduct_state(initial_path, "from-csv")
    assert "missing='a=NA'" in capture_input_error(sparkred.update, csv_state_path, table)
    assert update_and_count_rows(csv_state_path, table, missing="a=NA") == {"unchanged": 2}

    region_state_path = create_reduct_state(make_two_row_table(a=["EU", "AS"]), "region-codes")
    region_batch_path = write_input_file(tmp_path, "id,a,label\n3,NA,no\n")
    assert "codes such as" in capture_input_error(sparkred.update, region_state_path, region_batch_path)


def test_update_maps_variant_of_word_and_rejects_case_variant_of_code(create_reduct_state):
    state_path = create_reduct_state(FAULT_FIXTURES_DIRECTORY / "ids.csv")
    sparkred.update(state_path, FAULT_FIXTURES_DIRECTORY / "ids-dot-label.csv")
    batch = pa.table({"id": ["9"], "a": ["X"], "b": ["p"], "label": ["NO"]})
    assert "'X' in row 1, and the state has 'x'" in capture_input_error(sparkred.update, state_path, batch)
    sparkred.update(state_path, batch, case="fold")
    assert {row["label"] for row in read_live_rows(state_path).values()} == {"yes", "no"}


def test_update_keeps_case_variant_of_code_if_state_already_contains_case_variants(create_reduct_state):
    state_path = create_reduct_state(make_two_row_table(a=["x", "X"], b=["p", "q"]))
    batch = make_two_row_table(id=[3, 4], a=["x", "X"], b=["P", "q"], label=["YES", "no"])
    assert update_and_count_rows(state_path, batch) == {"inserted": 2}
    assert read_live_rows(state_path)[3] == {"id": 3, "a": "x", "b": "P", "label": "yes"}


def test_update_applies_stored_units_and_null_tokens_to_csv_and_arrow(create_reduct_state, tmp_path):
    csv_text = "id,rate,heat,label\n1,5.5%,-999,yes\n2,6.5%,3,no\n3,9%,4,no\n"
    csv_path = write_input_file(tmp_path, csv_text)
    state_path = create_reduct_state(csv_path, missing="heat=-999")
    assert update_and_count_rows(state_path, csv_path) == {"unchanged": 3}
    arrow_batch = pa.table({"id": [1], "rate": ["5.5 %"], "heat": [-999.0], "label": ["yes"]})
    assert update_and_count_rows(state_path, arrow_batch) == {"unchanged": 1}
    wrong_unit_path = write_input_file(tmp_path, csv_text.replace("%", "kg"))
    assert "'5.5kg'" in capture_input_error(sparkred.update, state_path, wrong_unit_path)


def test_update_rejects_inherited_header_rows_that_would_skip_data(create_reduct_state, tmp_path):
    two_header_path = write_input_file(tmp_path, "id,heat,label\n,degC,\n1,20,a\n2,50,b\n", "two_headers.csv")
    one_header_path = write_input_file(tmp_path, "id,heat,label\n1,20,a\n2,50,b\n", "one_header.csv")
    state_path = create_reduct_state(two_header_path, header_rows=2)
    assert update_and_count_rows(state_path, two_header_path) == {"unchanged": 2}
    assert "header_rows" in capture_input_error(sparkred.update, state_path, one_header_path)
    assert update_and_count_rows(state_path, one_header_path, header_rows=1) == {"unchanged": 2}

    string_table_path = write_input_file(tmp_path, "id,a,label\nKey,Answer,Answer\np,x,a\nq,y,b\n")
    string_state_path = create_reduct_state(string_table_path, "strings", header_rows=2)
    string_batch_path = write_input_file(tmp_path, "id,a,label\nr,x,a\ns,y,b\n")
    assert "header_rows=1" in capture_input_error(sparkred.update, string_state_path, string_batch_path)


def test_update_rejects_read_option_that_applies_to_none_of_its_inputs(create_reduct_state, tmp_path):
    state_path = create_reduct_state(write_input_file(tmp_path, "id;a;label\n1;x;yes\n2;y;no\n"), delimiter=";")
    table = make_two_row_table()
    assert update_and_count_rows(state_path, table) == {"unchanged": 2}
    assert "delimiter cannot apply" in capture_input_error(sparkred.update, state_path, table, delimiter=",")
    assert "no such column" in capture_input_error(sparkred.update, state_path, table, missing="b=1")
    result = sparkred.update(state_path, table, delete=write_input_file(tmp_path, "id\n9\n"), delimiter=",")
    assert (result.unchanged, result.unknown_ids) == (2, [9])


@pytest.mark.parametrize("input_type", OPTIONS_BY_INPUT_TYPE)
def test_format_1_state_parses_batches_with_rules_of_first_release(tmp_path, input_type):
    state_path = shutil.copytree(FORMAT_1_DIRECTORY / f"from-{input_type}", tmp_path / "state")
    rows_before = read_live_rows(state_path)
    applied_batch_path = write_table_file(input_type, range(9, 13), tmp_path)
    assert sparkred.update(state_path, applied_batch_path, batch_id="second").replayed
    result = sparkred.update(state_path, write_table_file(input_type, range(1, 15), tmp_path))
    assert get_nonzero_counts(result) == {"unchanged": 12, "inserted": 2}
    assert result.widened_columns == []
    assert rows_before.items() <= read_live_rows(state_path).items()


ID_GENERATORS = {
    "integers": lambda index: 2**53 + index,
    "versions": lambda index: f"7.1{'0' * index}",
    "exponents": lambda index: f"{index + 1}E{index}",
    "codes": lambda index: f"{index:03}",
    "padded": lambda index: f"A{index}" + " " * (index % 3),
    "padding_variants": lambda index: f"A{index // 2}" + " " * (index % 2),
    "decomposed": lambda index: f"u\u0308{index}好",
    "special_strings": lambda index: ["NA", "1", "1.0", "true", "a,b", 'say "hi"', "C:\\x\\", "a\nb"][index],
    "decimals": lambda index: Decimal(10**17) + Decimal(index) / 10**10,
    "floats": lambda index: np.float32(index / 10),
    "times": lambda index: datetime(2024, 1, 2, tzinfo=UTC) + timedelta(microseconds=index),
}
VALUE_SAMPLERS = {
    "decimal": lambda rng: Decimal(rng.randrange(-9999, 9999)).scaleb(-2),
    "float32": lambda rng: np.float32(rng.gauss(0, 1) * 10 ** rng.randrange(-3, 3)),
    "float64": lambda rng: rng.gauss(0, 1),
    "count": lambda rng: rng.randrange(100),
    "day": lambda rng: date(2024, 1, 1) + timedelta(days=rng.randrange(99)),
    "time": lambda rng: datetime(2024, 1, 1, tzinfo=UTC) + timedelta(microseconds=rng.randrange(10**13)),
    "flag": lambda rng: rng.random() < 0.5,
    "padded": lambda rng: rng.choice(["red  ", " blue", "green"]),
    "accents": lambda rng: rng.choice(["e\u0301te\u0301", "好瓜", "a\u00a0b", 'q"\\,']),
    "awkward": lambda rng: rng.choice(["NA", "?", "", "x", "007"]),
}
# At least one format cannot represent these exactly, so a table that contains them may be rejected.
AMBIGUOUS_ID_TYPES = {"padding_variants", "special_strings", "decimals", "floats"}
AMBIGUOUS_COLUMNS = {"awkward", "flag"}


def get_id_type(seed):
    """Return the key of `ID_GENERATORS` that `make_random_table(seed)` uses."""
    return list(ID_GENERATORS)[seed % len(ID_GENERATORS)]


def make_random_table(seed):
    """Return 8 rows with an id, an attribute that determines the label, and 4 random columns of `VALUE_SAMPLERS`."""
    rng = random.Random(seed)
    row_indices = range(8)
    generate_id = ID_GENERATORS[get_id_type(seed)]
    columns = {"id": [generate_id(index) for index in row_indices], "a": ["pq"[index % 2] for index in row_indices]}
    for name in rng.sample(sorted(VALUE_SAMPLERS), 4):
        sample_value = VALUE_SAMPLERS[name]
        # The first value is never null, so that Arrow can infer the type.
        columns[name] = [None if index > 0 and rng.random() < 0.2 else sample_value(rng) for index in row_indices]
    columns["label"] = ["no" if index % 2 else "yes" for index in row_indices]
    return pa.table(columns)


def write_csv_file(table, path):
    """Write `table` with the csv module. A float32 gets the shortest digits that identify it as a float32."""
    columns = []
    for column in table.columns:
        values = column.to_pylist()
        if column.type == pa.float32():
            values = [None if value is None else np.float32(value) for value in values]
        columns.append(values)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([table.column_names, *zip(*columns, strict=True)])


def export_table(table, format_name, directory, spark):
    """Convert `table` with the standard writer of `format_name`. Return a DataFrame, or a path in `directory`."""
    if format_name == "pandas":
        return table.to_pandas()
    if format_name == "spark":
        from pyspark.sql.pandas.types import from_arrow_schema

        rows = [tuple(row.values()) for row in table.to_pylist()]
        return spark.createDataFrame(rows, from_arrow_schema(table.schema))
    path = directory / f"table.{format_name}"
    if format_name == "parquet":
        pq.write_table(table, path)
    elif format_name == "csv":
        write_csv_file(table, path)
    else:
        path.write_text("".join(json.dumps(row, default=str) + "\n" for row in table.to_pylist()))
    return path


def check_round_trips(seed, format_pairs, directory, spark=None):
    """For each of `format_pairs`, store a random table from the first format and add it again in the second.

    Asserts that each update changes nothing, or that the table is rejected and has ambiguous ids or columns.

    Returns:
        A Counter of the outcomes "unchanged" and "rejected".
    """
    table = make_random_table(seed)
    format_names = {format_name for pair in format_pairs for format_name in pair}
    inputs = {format_name: export_table(table, format_name, directory, spark) for format_name in format_names}
    outcomes = Counter()
    for initial_format, batch_format in format_pairs:
        state_path = directory / f"{seed}-{initial_format}"
        try:
            if not state_path.exists():
                sparkred.reduce(inputs[initial_format], id="id", label="label", method="widar", state=state_path)
            files_before = read_all_files(state_path)
            result = sparkred.update(state_path, inputs[batch_format])
        except InputError:
            assert get_id_type(seed) in AMBIGUOUS_ID_TYPES or AMBIGUOUS_COLUMNS & set(table.column_names)
            outcomes["rejected"] += 1
            continue
        assert (get_nonzero_counts(result), result.rows) == ({"unchanged": 8}, 8), (seed, initial_format, batch_format)
        assert read_all_files(state_path) == files_before
        outcomes["unchanged"] += 1
    return outcomes


def test_random_table_added_again_in_another_format_is_unchanged_or_rejected(tmp_path):
    format_pairs = list(permutations(["parquet", "csv", "jsonl", "pandas"], 2))
    outcomes = Counter()
    for seed in range(2 * len(ID_GENERATORS)):
        outcomes += check_round_trips(seed, format_pairs, tmp_path)
    assert outcomes["unchanged"] > 100


@pytest.mark.spark
@pytest.mark.long
def test_random_table_added_again_to_or_from_spark_is_unchanged_or_rejected(tmp_path, spark):
    format_pairs = [("spark", "csv"), ("spark", "parquet"), ("jsonl", "spark")]
    outcomes = Counter()
    for seed in (0, 4, 8, 10):
        outcomes += check_round_trips(seed, format_pairs, tmp_path, spark)
    assert outcomes["unchanged"] > 4


@pytest.mark.spark
def test_files_written_by_spark_match_their_source_dataframe(create_reduct_state, tmp_path, spark):
    frame = spark.sql(
        r"""SELECT * FROM VALUES (1, 'say "hi"', timestamp'9999-12-31 00:00:00Z', 'yes'),
        (2, 'C:\\a,b\\', timestamp'2024-01-02 03:04:05.123Z', 'no') AS rows(id, a, at, label)"""
    )
    state_path = create_reduct_state(frame)
    frame.write.parquet(str(tmp_path / "parquet"))
    frame.write.csv(str(tmp_path / "csv"), header=True)
    for directory_name in ("parquet", "csv"):
        assert update_and_count_rows(state_path, tmp_path / directory_name) == {"unchanged": 2}
    result = {"reduct": ["a", "at"], "id": "id", "label": "label"}
    sparkred.apply(tmp_path / "parquet", result, output=tmp_path / "out.parquet")
    assert spark.read.parquet(str(tmp_path / "out.parquet")).exceptAll(frame).count() == 0


def test_batch_missing_option_overrides_stored_null_tokens_only_for_named_column(create_reduct_state, tmp_path):
    csv_text = "id,heat,region,label\n1,-999,EU,yes\n2,3,AS,no\n3,4,EU,no\n"
    initial_path = write_input_file(tmp_path, csv_text)
    batch_path = write_input_file(tmp_path, csv_text + "4,5,NA,yes\n", "batch.csv")
    for state_name, stored_missing in (("per-column", "heat=-999"), ("all-columns", ",-999")):
        state_path = create_reduct_state(initial_path, state_name, missing=stored_missing)
        assert update_and_count_rows(state_path, batch_path, missing="region=") == {"unchanged": 3, "inserted": 1}
    state_path = create_reduct_state(initial_path, "overridden", missing="heat=-999")
    assert update_and_count_rows(state_path, initial_path, missing="heat=") == {"unchanged": 2, "replaced": 1}


@pytest.mark.parametrize(("true_text", "false_text"), [("True", "False"), ("TRUE", "FALSE"), ("true", "false")])
def test_boolean_batch_matches_stored_booleans_and_no_other_text(create_reduct_state, tmp_path, true_text, false_text):
    state_path = create_reduct_state(write_input_file(tmp_path, f"id,a,label\n1,{true_text},up\n2,{false_text},down\n"))
    batch = make_two_row_table(a=[True, False], label=["up", "down"])
    assert update_and_count_rows(state_path, batch) == {"unchanged": 2}
    boolean_label_batch = make_two_row_table(a=[True, False], label=[True, False])
    assert "has booleans there" in capture_input_error(sparkred.update, state_path, boolean_label_batch)
