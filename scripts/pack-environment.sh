#!/usr/bin/env bash
# Pack sparkred and its dependencies for `spark-submit --archives`.
# Usage: pack-environment.sh [--extras LIST] [--wheel FILE] [OUTPUT.tar.gz]
#   --extras LIST  The comma-separated extras to install. The default is delta,hdfs,report.
#   --wheel FILE   Install this wheel of sparkred instead of the checkout.
# Run it on the executors' platform and processor, because the archive contains compiled kernels. It contains no
# interpreter: it links to this Python (or to $PYTHON), which the executors must have at the same path.
set -euo pipefail
project_directory=$(cd "$(dirname "$0")/.." && pwd)
extras=delta,hdfs,report
package=$project_directory
output_path=artifacts/sparkred-env.tar.gz

exit_with_usage() {
    echo "$1 Usage: $0 [--extras LIST] [--wheel FILE] [OUTPUT.tar.gz]" >&2
    exit 2
}

while (($#)); do
    case $1 in
        --extras | --wheel) (($# > 1)) || exit_with_usage "$1 requires a value." ;;&
        --extras) extras=$2 && shift ;;
        --wheel) package=$(realpath -e "$2") && shift || exit 2 ;;
        -*) exit_with_usage "Unknown option $1." ;;
        *) output_path=$1 ;;
    esac
    shift
done
# pip only warns of an unknown extra. The others that are excluded contain pyspark, which the cluster provides.
for extra in ${extras//,/ }; do
    [[ $extra =~ ^(delta|hdfs|iceberg|report|sklearn)$ ]] ||
        exit_with_usage "--extras accepts delta, hdfs, iceberg, report and sklearn, got '$extra'."
done
output_path=$(realpath -m "$output_path")
cd "$project_directory"
build_directory=$(mktemp -d)
trap 'rm -rf "$build_directory"' EXIT
unset PYTHONPATH # pip would skip the packages that it finds there

"${PYTHON:-python3}" -m venv "$build_directory/env"
"$build_directory/env/bin/python" -m pip install --quiet --constraint constraints.txt "$package${extras:+[$extras]}"
"$build_directory/env/bin/python" -I scripts/pack_kernels.py
"${PYTHON:-python3}" -m venv "$build_directory/packer"
"$build_directory/packer/bin/python" -m pip install --quiet venv-pack
mkdir -p "$(dirname "$output_path")"
"$build_directory/packer/bin/venv-pack" --quiet --force --compress-level 1 \
    --prefix "$build_directory/env" --output "$output_path"
echo "$output_path"
