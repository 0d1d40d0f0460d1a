#!/usr/bin/env bash
# Start or stop a standalone Spark cluster on the loopback address: cluster.sh start [WORKERS] | stop
# Requires pyspark in the active Python environment. Each worker has one core. `start` prints the master's URL.
set -euo pipefail
cluster_directory=${SPARKRED_CLUSTER_DIR:-$(cd "$(dirname "$0")/.." && pwd)/.cluster}
port=${SPARKRED_CLUSTER_PORT:-7077}
master_url=spark://127.0.0.1:$port

# start_daemon NAME CLASS HOST [ARGUMENT...]: run a Spark daemon in the background, with NAME.log and NAME.pid.
start_daemon() {
    local name=$1 class=$2 host=$3
    nohup "$SPARK_HOME/bin/spark-class" "org.apache.spark.deploy.$class" --host "$host" --webui-port 0 "${@:4}" \
        > "$cluster_directory/$name.log" 2>&1 < /dev/null &
    echo $! > "$cluster_directory/$name.pid"
}

# wait_for_log_line NAME PATTERN: wait up to 2 minutes for NAME to log PATTERN, or else stop the cluster and exit.
wait_for_log_line() {
    local name=$1 pattern=$2
    for _ in $(seq 240); do
        grep -qs "$pattern" "$cluster_directory/$name.log" && return
        kill -0 "$(cat "$cluster_directory/$name.pid")" 2> /dev/null || break
        sleep 0.5
    done
    echo "The Spark daemon $name did not start. See $cluster_directory/$name.log." >&2
    stop_cluster
    exit 1
}

start_cluster() {
    local worker_count=$1
    if compgen -G "$cluster_directory/*.pid" > /dev/null; then
        echo "$cluster_directory has the PID files of a cluster. Run \`$0 stop\` first." >&2
        exit 2
    fi
    mkdir -p "$cluster_directory"
    SPARK_HOME=${SPARK_HOME:-$(python -c 'import pyspark; print(pyspark.__path__[0])')}
    export SPARK_HOME SPARK_LOCAL_IP=127.0.0.1 SPARK_DAEMON_MEMORY=256m
    export SPARK_MASTER_OPTS="-Dspark.master.rest.enabled=false -Dspark.port.maxRetries=0"
    start_daemon master master.Master 127.0.0.1 --port "$port"
    wait_for_log_line master "New state: ALIVE"
    for worker in $(seq "$worker_count"); do
        # Alternate two names of the loopback address, because Spark runs a speculative task only on a different host.
        host=$( ((worker % 2)) && echo 127.0.0.1 || echo localhost)
        start_daemon "worker-$worker" worker.Worker "$host" --cores 1 --memory 2g \
            --work-dir "$cluster_directory/worker-$worker" "$master_url"
    done
    for worker in $(seq "$worker_count"); do
        wait_for_log_line "worker-$worker" "Successfully registered"
    done
    echo "$master_url"
}

stop_cluster() {
    for pid_file in "$cluster_directory"/worker-*.pid "$cluster_directory/master.pid"; do
        [ -f "$pid_file" ] || continue
        pid=$(cat "$pid_file")
        # After a reboot, the PID may belong to another process.
        if ps -ww -o args= -p "$pid" | grep -q org.apache.spark.deploy; then
            kill "$pid"
            while ps -ww -o args= -p "$pid" | grep -q org.apache.spark.deploy; do sleep 0.2; done
        fi
        rm "$pid_file"
    done
}

case ${1:-} in
    start) start_cluster "${2:-2}" ;;
    stop) stop_cluster ;;
    *) echo "Usage: $0 start [WORKERS] | stop" >&2 && exit 2 ;;
esac
