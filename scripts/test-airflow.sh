#!/usr/bin/env bash
# Run examples/airflow_dag.py on Airflow: for two days, for a cleared day, and for a faulty batch and its correction.
# Run it in an environment that has sparkred. Airflow has its own, and starts no server.
#   SPARKRED_AIRFLOW_VENV  an environment that has apache-airflow (default: install one in a temporary directory)
set -euo pipefail
cd "$(dirname "$0")/.."
directory=$(mktemp -d)
trap 'rm -rf "$directory"' EXIT

airflow_venv=${SPARKRED_AIRFLOW_VENV:-$directory/venv}
if [ ! -x "$airflow_venv/bin/airflow" ]; then
    python -m venv "$airflow_venv"
    "$airflow_venv/bin/python" -m pip install --quiet apache-airflow
fi

state=$directory/loans\ state
batches=$directory/batches
export AIRFLOW_HOME=$directory/airflow
export AIRFLOW__CORE__DAGS_FOLDER=$directory/dags
export AIRFLOW__CORE__LOAD_EXAMPLES=false
export AIRFLOW__CORE__DEFAULT_TASK_RETRY_DELAY=0
export AIRFLOW_VAR_SPARKRED_STATE=$state
export AIRFLOW_VAR_SPARKRED_BATCHES=$batches
mkdir "$batches" "$AIRFLOW__CORE__DAGS_FOLDER"
cp examples/airflow_dag.py "$AIRFLOW__CORE__DAGS_FOLDER"
"$airflow_venv/bin/airflow" db migrate > "$directory/airflow.log" 2>&1

# check_run DATE STATUS ROW_COUNT: run the DAG for DATE, and check its STATUS and the state's ROW_COUNT.
check_run() {
    local status=success row_count
    "$airflow_venv/bin/airflow" dags test sparkred_nightly "$1" > "$directory/airflow.log" 2>&1 || status=failed
    row_count=$(python -c 'import sys, sparkred; print(sparkred.history(sys.argv[1]).rows)' "$state")
    echo "$1: $status, $row_count rows"
    if [ "$status $row_count" != "$2 $3" ]; then
        cat "$directory/airflow.log"
        echo "Expected the status $2 and $3 rows." >&2
        exit 1
    fi
}

python examples/make_loans.py "$directory"
sparkred reduce "$directory/loans.csv" --label outcome --id loan_id --state "$state" --quiet > /dev/null
sed -n '1p; 2,61p' "$directory/loans-new.csv" > "$batches/2027-01-01.csv"
sed -n '1p; 62,121p' "$directory/loans-new.csv" > "$batches/2027-01-02.csv"
sed -n '1p; 122,$p' "$directory/loans-new.csv" > "$directory/corrected.csv"
sed 's/,USD,/,EUR,/' "$directory/corrected.csv" > "$batches/2027-01-03.csv"

check_run 2027-01-01 success 3060
check_run 2027-01-02 success 3120
check_run 2027-01-01 success 3120
check_run 2027-01-03 failed 3120
cp "$directory/corrected.csv" "$batches/2027-01-03.csv"
check_run 2027-01-03 success 3200
