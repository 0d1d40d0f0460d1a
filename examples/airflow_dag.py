"""An Airflow 3 DAG that applies each day's batch to a sparkred state, and then vacuums the state.

It reads the Airflow variables `sparkred_state` (the state's path) and `sparkred_batches` (a directory with one
YYYY-MM-DD.csv for each day), and needs the `sparkred` command on the PATH of the worker.
"""

from datetime import UTC, datetime

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG

# Values reach the shell as environment variables, so that it never parses a path.
ENVIRONMENT = {
    "STATE": "{{ var.value.sparkred_state }}",
    "BATCH": "{{ var.value.sparkred_batches }}/{{ ds }}.csv",
    "BATCH_ID": "{{ ds }}",  # the same in a retry or a cleared task, which is therefore a replay
}

with DAG(
    "sparkred_nightly",
    start_date=datetime(2027, 1, 1, tzinfo=UTC),
    schedule="@daily",
    catchup=True,
    max_active_runs=1,
    default_args={"env": ENVIRONMENT, "append_env": True, "retries": 3},
):
    update = BashOperator(
        task_id="update",
        bash_command='sparkred update "$STATE" --add "$BATCH" --batch-id "$BATCH_ID" --reject-on drift,refusal',
        depends_on_past=True,  # a failed day blocks the later ones, so batches are applied in order
    )
    vacuum = BashOperator(task_id="vacuum", bash_command='sparkred vacuum "$STATE"')
    update >> vacuum
