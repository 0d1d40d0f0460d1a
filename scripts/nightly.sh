#!/bin/sh
# Update a state from a Delta table or an inbox directory, vacuum it, and fail if the feed has stalled. For cron:
#
#   15 2 * * *  /opt/sparkred/scripts/nightly.sh /data/state /data/customers
#
# A Delta table, given as a directory or a URI, is read from the version that the state last recorded. Its batch ids are
# delta-RUN_ID-1, delta-RUN_ID-2 and so on.
#
# In an inbox, a batch is a directory such as 2031-05-17/. It contains tables named add, delete, changes or snapshot
# (add.parquet, delete.csv, ...), and an empty file _SUCCESS that is written last. The directory's name is the batch id,
# and batches are applied in name order. The result is written to applied.json in the directory. A batch that fails, is
# incomplete or is rejected by --reject-on blocks the later ones, because they may depend on it.
#
# A run may be killed or repeated at any time. A run with the same RUN_ID first replays the earlier run's batches, and so
# has the same exit code, and then applies newer batches. Further arguments are passed to `sparkred update`.
#
# Environment variables:
#   SPARKRED     the sparkred executable
#   RUN_ID       the id that a run shares with its retries (default: the local date)
#   RETAIN_DAYS  the number of days for which versions can be restored
#   ERASE_DAYS   the number of days for which deleted and expired rows may remain in the files
#   STALL_DAYS   the number of days without new data after which the run exits with 75 (default: 3; inf for no limit)
set -eu

exit_with_usage() {
    echo "Usage: $0 STATE INBOX_DIRECTORY|DELTA_TABLE [options of sparkred update]" >&2
    exit 2
}
[ $# -ge 2 ] || exit_with_usage
state=$1
feed=$2
shift 2
set -- --log-level info "$@" # logs commits, drift and new columns, unless a later argument overrides it
sparkred=${SPARKRED:-sparkred}
python=$(dirname "$(command -v "$sparkred")")/python
[ -x "$python" ] || python=python3
run_id=${RUN_ID:-$(date +%F)}
exit_code=0

# query_history PROGRAM ARGUMENT...: run the Python PROGRAM with the state's history in `versions`.
query_history() {
    history_json=$("$sparkred" history "$state" --json) || exit
    program=$1
    shift
    printf %s "$history_json" | "$python" -c "
import datetime, json, sys, time
versions = json.load(sys.stdin)['versions']
def get_age_seconds(version):
    return time.time() - datetime.datetime.fromisoformat(version['time']).timestamp()
$program" "$@"
}

# Print the name of each inbox batch to apply or replay, one per line.
list_pending_batches() {
    query_history "
from pathlib import Path
inbox, run_id = sys.argv[1:]
applied_ids = {version['batch_id'] for version in versions if version['in_effect']}

def is_applied(batch):
    result_path = batch / 'applied.json'
    if not result_path.exists():
        return False
    # A result that is older than the state was written for an earlier state.
    return batch.name in applied_ids or time.time() - result_path.stat().st_mtime > get_age_seconds(versions[0])

def has_alerted_in_this_run(batch):
    alert_path = batch / '.alerted-run'
    return alert_path.exists() and alert_path.read_text() == run_id

for batch in sorted(Path(inbox).iterdir()):
    if batch.is_dir() and not batch.name.startswith('.'):
        if not is_applied(batch) or has_alerted_in_this_run(batch):
            print(batch.name)" "$feed" "$run_id"
}

# Exit with 75 (EX_TEMPFAIL) if the feed has delivered no data for more than STALL_DAYS.
fail_if_feed_stalled() {
    query_history "
SECONDS_PER_DAY = 86400
feed, stall_days = sys.argv[1:]

def has_new_data(version):
    is_inbox_batch = version['batch_id'] and not version['batch_id'].startswith('delta-')
    return is_inbox_batch or version['inserted'] or version['replaced']

data_versions = [version for version in versions if version['in_effect'] and has_new_data(version)]
last_version = data_versions[-1] if data_versions else versions[0]
if get_age_seconds(last_version) > float(stall_days) * SECONDS_PER_DAY:
    last_time = last_version['time']
    print(f'The feed {feed} has stalled: no new data since {last_time} (STALL_DAYS={stall_days}).', file=sys.stderr)
    sys.exit(75)" "$feed" "${STALL_DAYS:-3}"
}

# Succeed if --reject-on rejected the batch of the last result.
is_rejected() {
    printf %s "$result_json" | "$python" -c "import json, sys; sys.exit(not json.load(sys.stdin).get('rejected_on'))"
}

# run_update ARGUMENT...: run `sparkred update`, and store its output in result_json.
# An update that failed or was rejected ends the run. Any other nonzero exit code is from --fail-on, and the highest one
# is deferred to the end.
run_update() {
    result_json=$("$sparkred" update "$state" --json "$@" </dev/null) || {
        update_exit_code=$?
        [ -n "$result_json" ] || exit "$update_exit_code"
        if is_rejected; then
            printf '%s\n' "$result_json"
            exit "$update_exit_code"
        fi
        [ "$update_exit_code" -le "$exit_code" ] || exit_code=$update_exit_code
    }
}

# apply_inbox_batch DIRECTORY ARGUMENT...: apply the tables in DIRECTORY, and write the result there.
apply_inbox_batch() {
    batch_directory=$1
    shift
    for input_name in add delete changes snapshot; do
        previous_path=
        for table_path in "$batch_directory/$input_name" "$batch_directory/$input_name".*; do
            [ -e "$table_path" ] || continue
            if [ -n "$previous_path" ]; then
                echo "A batch can have only one $input_name table. Remove $previous_path or $table_path." >&2
                exit 2
            fi
            previous_path=$table_path
            set -- "$@" "--$input_name" "$table_path"
        done
    done
    run_update --batch-id="$(basename "$batch_directory")" "$@"
    [ "$exit_code" -eq 0 ] || printf %s "$run_id" >"$batch_directory/.alerted-run"
    printf '%s\n' "$result_json" >"$batch_directory/applied.json.part"
    mv "$batch_directory/applied.json.part" "$batch_directory/applied.json"
}

# Apply the pending batches in order, up to the first incomplete one.
apply_inbox() {
    batch_names=$(list_pending_batches)
    while IFS= read -r batch_name && [ -n "$batch_name" ]; do
        if [ ! -e "$feed/$batch_name/_SUCCESS" ]; then
            echo "$feed/$batch_name has no _SUCCESS file. It and all later batches are deferred to the next run." >&2
            break
        fi
        apply_inbox_batch "$feed/$batch_name" "$@"
    done <<END
$batch_names
END
}

# Succeed if the last result is a replay that leaves newer versions of the Delta table unapplied.
is_behind_source() {
    printf %s "$result_json" | "$python" -c "
import json, sys
result = json.load(sys.stdin)
is_replay = result['replayed'] and result['batch_id'] == sys.argv[1]
sys.exit(not is_replay or result['source_version'] == result['latest_source_version'])" "$batch_id"
}

# Replay this run's earlier batches, if any, and then apply the Delta table's newer changes.
apply_delta_changes() {
    batch_number=0
    while [ "$batch_number" -eq 0 ] || is_behind_source; do
        batch_number=$((batch_number + 1))
        batch_id=delta-$run_id-$batch_number
        run_update --changes "$feed" --batch-id="$batch_id" "$@"
        printf '%s\n' "$result_json"
    done
}

if [ -d "$feed/_delta_log" ] || [ "${feed#*://}" != "$feed" ]; then
    apply_delta_changes "$@"
elif [ -d "$feed" ]; then
    apply_inbox "$@"
else
    exit_with_usage
fi

"$sparkred" vacuum "$state" ${RETAIN_DAYS:+--retain-days "$RETAIN_DAYS"} ${ERASE_DAYS:+--erase-days "$ERASE_DAYS"}
fail_if_feed_stalled
exit "$exit_code"
