#!/usr/bin/env bash
# Install the wheel outside the checkout, and submit each production command to a standalone cluster with the packed
# environment, from Delta to Delta. Fail unless the results equal those computed in process.
# Requires pyspark in the active Python environment, or SPARK_HOME. PYTHON sets the interpreter, as when packing.
set -euo pipefail
scripts_directory=$(cd "$(dirname "$0")" && pwd)
project_directory=$(dirname "$scripts_directory")
SPARK_HOME=${SPARK_HOME:-$(python -c 'import pyspark; print(pyspark.__path__[0])')}
work_directory=$(mktemp -d)
export SPARK_HOME SPARKRED_CLUSTER_DIR=$work_directory/cluster
unset PYTHONPATH # so that no process can import the checkout
cd "$work_directory"

# Keep the work directory after a failure, for its logs.
trap '"$scripts_directory/cluster.sh" stop; echo "Failed. The logs are in $work_directory." >&2' EXIT

"${PYTHON:-python3}" -m venv driver
driver/bin/python -m pip wheel --quiet --no-deps --wheel-dir dist "$project_directory"
wheel_path=$(echo dist/sparkred-*.whl)
driver/bin/python -m pip install --quiet --constraint "$project_directory/constraints.txt" "${wheel_path}[delta,report]"
"$scripts_directory/pack-environment.sh" --wheel "$wheel_path" environment.tar.gz
driver/bin/python -I "$project_directory/examples/make_loans.py" .
master_url=$("$scripts_directory/cluster.sh" start)

SPARK_LOCAL_IP=127.0.0.1 PYSPARK_DRIVER_PYTHON=$work_directory/driver/bin/python PYSPARK_PYTHON=./env/bin/python \
    driver/bin/python -I "$scripts_directory/compare_cluster_results.py" \
    "$SPARK_HOME/bin/spark-submit" --master "$master_url" --properties-file "$project_directory/conf/spark.conf" \
    --conf spark.driver.host=127.0.0.1 --conf spark.ui.enabled=false --archives "$work_directory/environment.tar.gz#env" \
    "$(driver/bin/python -m sparkred.jobs)"

trap - EXIT
"$scripts_directory/cluster.sh" stop
rm -rf "$work_directory"
