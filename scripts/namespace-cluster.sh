#!/usr/bin/env bash
# Run a command on a temporary standalone Spark cluster of three hosts: namespace-cluster.sh COMMAND [ARGUMENT...]
# Requires root, iproute2, and pyspark in the active Python environment.
#
# Each host is a network namespace with no route to the real network, and has a disk of its own for TMPDIR and Spark's
# local directories. All other paths are shared, as a distributed file system is. Host 1 runs the master and COMMAND,
# with the master's URL in $MASTER. Hosts 2 and 3 each run a one-core worker. COMMAND can inspect the disks and logs in
# $SPARKRED_CLUSTER_DIR, as host-N/ and host-N.log. The hosts and that directory are removed when COMMAND ends.
set -euo pipefail
if [ $# -eq 0 ]; then
    echo "Usage: $0 COMMAND [ARGUMENT...]" >&2
    exit 2
fi
subnet=10.213.0
namespace_prefix=sparkred-$$
SPARK_HOME=${SPARK_HOME:-$(python -c 'import pyspark; print(pyspark.__path__[0])')}
SPARKRED_CLUSTER_DIR=$(mktemp -d)
export SPARK_HOME SPARKRED_CLUSTER_DIR MASTER=spark://$subnet.1:7077 SPARK_DAEMON_MEMORY=256m
disk=$SPARKRED_CLUSTER_DIR/disk
namespaces=()

remove_cluster() {
    for namespace in "${namespaces[@]}"; do
        while pids=$(ip netns pids "$namespace") && [ -n "$pids" ]; do
            xargs kill -KILL <<< "$pids" 2> /dev/null || true
            sleep 0.1
        done
        ip netns delete "$namespace"
    done
    rm -rf "$SPARKRED_CLUSTER_DIR"
}

# create_host NUMBER: create a namespace with the address $subnet.NUMBER, connected to the bridge of host 1.
create_host() {
    local number=$1 namespace=$namespace_prefix-$1
    mkdir "$SPARKRED_CLUSTER_DIR/host-$number"
    ip netns add "$namespace"
    namespaces+=("$namespace")
    if [ "$number" = 1 ]; then
        ip -netns "$namespace" link add name eth0 type bridge
    else
        ip -netns "$namespace_prefix-1" link add name "port$number" type veth peer name eth0 netns "$namespace"
        ip -netns "$namespace_prefix-1" link set dev "port$number" master eth0 up
    fi
    ip -netns "$namespace" address add "$subnet.$number/24" dev eth0
    ip -netns "$namespace" link set dev eth0 up
    ip -netns "$namespace" link set dev lo up
}

# run_on_host NUMBER COMMAND...: the host's name is its address, because the hosts have no DNS.
run_on_host() {
    local number=$1 address=$subnet.$1
    SPARK_LOCAL_IP=$address SPARK_LOCAL_DIRS=$disk TMPDIR=$disk \
        ip netns exec "$namespace_prefix-$number" unshare --mount --uts \
        bash -c 'mount --bind "$1" "$TMPDIR" && hostname "$SPARK_LOCAL_IP" && exec "${@:2}"' - \
        "$SPARKRED_CLUSTER_DIR/host-$number" "${@:2}"
}

# start_daemon NUMBER CLASS [ARGUMENT...]
start_daemon() {
    run_on_host "$1" "$SPARK_HOME/bin/spark-class" "org.apache.spark.deploy.$2" --host "$subnet.$1" "${@:3}" \
        &> "$SPARKRED_CLUSTER_DIR/host-$1.log" < /dev/null &
}

# wait_for_worker NUMBER: wait up to 5 minutes for the worker to register, or else print its log and exit.
wait_for_worker() {
    local log_path=$SPARKRED_CLUSTER_DIR/host-$1.log
    for _ in $(seq 600); do
        grep -qs "Successfully registered" "$log_path" && return
        sleep 0.5
    done
    echo "The worker on host $1 did not register with $MASTER:" >&2
    cat "$log_path" >&2
    exit 1
}

trap remove_cluster EXIT
mkdir "$disk"
for number in 1 2 3; do create_host "$number"; done
start_daemon 1 master.Master
for number in 2 3; do start_daemon "$number" worker.Worker --cores 1 --memory 2g --work-dir "$disk/work" "$MASTER"; done
for number in 2 3; do wait_for_worker "$number"; done
run_on_host 1 "$@"
