"""Run a nightly pipeline in process and through spark-submit, and fail unless the results and outputs are equal.

Usage: compare_cluster_results.py SPARK_SUBMIT [OPTION...] JOB

test-cluster.sh calls this in a temporary directory that contains the tables of examples/make_loans.py.
"""

import json
import shlex
import subprocess
import sys
from operator import itemgetter
from pathlib import Path

from deltalake import DeltaTable, write_deltalake
from pyarrow import csv

LAUNCHER_BY_DIRECTORY = {Path("in-process"): [sys.executable, "-m", "sparkred"], Path("cluster"): sys.argv[1:]}
ROLES = "--label outcome --id loan_id"
DELTA_OUTPUT = "--output-format delta --partition-by"


def check_condition(condition, description):
    """Exit with an error that contains `description` unless `condition` is true."""
    if not condition:
        sys.exit(f"Check failed: {description}")


def run_with_each_launcher(command_line, expected_exit_code=0):
    """Run `command_line` in each launcher's directory, and return the standard outputs."""
    print(f"sparkred {command_line}", flush=True)
    outputs = []
    for directory, launcher in LAUNCHER_BY_DIRECTORY.items():
        directory.mkdir(exist_ok=True)
        process = subprocess.run([*launcher, *shlex.split(command_line)], cwd=directory, capture_output=True, text=True)
        description = f"exit code {process.returncode} in {directory}\n{process.stdout}{process.stderr}"
        check_condition(process.returncode == expected_exit_code, description)
        outputs.append(process.stdout)
    return outputs


def compare_results(command_line, *field_names):
    """Require that `command_line` gives equal `field_names` with both launchers, and return the cluster's result."""
    expected, actual = map(json.loads, run_with_each_launcher(f"{command_line} --json"))
    for name in field_names:
        check_condition(
            actual[name] == expected[name], f"{name} is {actual[name]!r}, but {expected[name]!r} in process"
        )
    return actual


def compare_delta_outputs(name, version):
    """Require that both Delta tables called `name` are at `version` and equal, and have every loan of the source."""
    tables = [DeltaTable(directory / name) for directory in LAUNCHER_BY_DIRECTORY]
    check_condition(all(table.version() == version for table in tables), f"{name} is not at version {version}")
    expected, actual, source = (read_sorted_rows(table) for table in [*tables, DeltaTable("loans")])
    check_condition(actual == expected, f"the rows of {name} differ from those written in process")
    has_source_ids = [row["loan_id"] for row in actual] == [row["loan_id"] for row in source]
    check_condition(has_source_ids, f"{name} does not have the ids of the source")


def read_sorted_rows(delta_table):
    """Read the rows of `delta_table` with `deltalake`, in the order of their ids."""
    rows = delta_table.to_pyarrow_table(engine="datafusion").to_pylist()
    return sorted(rows, key=itemgetter("loan_id"))


def read_loans(path):
    """Read the CSV file at `path`, in which an empty field is missing."""
    return csv.read_csv(path, convert_options=csv.ConvertOptions(strings_can_be_null=True))


def main():
    """Fit on a Delta table, follow its changes, and write Delta outputs."""
    properties = {"delta.enableChangeDataFeed": "true"}
    write_deltalake("loans", read_loans("loans.csv"), partition_by="region", configuration=properties)
    compare_results(f"reduce ../loans {ROLES} --state state", "reduct", "steps", "pairs", "rows")
    compare_results(f"select ../loans {ROLES}", "selected", "suspects")
    compare_results(f"rules ../loans {ROLES} --save rules.json", "rules", "default")
    compare_results(f"apply state --output reduced {DELTA_OUTPUT} outcome", "columns", "rows")
    compare_delta_outputs("reduced", version=0)

    write_deltalake("loans", read_loans("loans-new.csv"), mode="append")
    DeltaTable("loans").delete("loan_id % 50 = 0")
    compare_results("update state --changes ../loans", "reduct", "rows", "version", "source_version")
    compare_results(f"predict ../loans --result rules.json --output scored {DELTA_OUTPUT} region,prediction", "rows")
    compare_delta_outputs("scored", version=0)
    compare_results("apply state --output reduced --output-format delta --overwrite", "columns", "output_version")
    compare_delta_outputs("reduced", version=1)

    compare_results("vacuum state --retain-days 0")
    compare_results("report state --output report.html")
    check_condition("</html>" in Path("cluster/report.html").read_text(), "the report is incomplete")
    check_condition(compare_results("history state")["versions"], "the history is empty")
    run_with_each_launcher("apply state --output reduced --output-format delta", expected_exit_code=2)
    print("The cluster's results equal those computed in process.")


if __name__ == "__main__":
    main()
