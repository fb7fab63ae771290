#!/usr/bin/env bash
# Runs fsljax on every host of a TPU pod slice. After a preemption, run it again: the run resumes.
#
#   scripts/launch_pod.sh TPU_NAME ZONE --config cosoc --data gs://BUCKET/mini --workdir gs://BUCKET/runs/cosoc
#
# Run it from a checkout, on a machine where gcloud is signed in. The hosts need Python 3.11 or later.
set -euo pipefail
[[ $# -ge 3 ]] || { sed -n '2,6s/^# \?//p' "$0" >&2; exit 2; }
name=$1 zone=$2
shift 2
tpu() { gcloud compute tpus tpu-vm "$@" --zone="$zone" --worker=all; }

wheels=$(mktemp -d)
trap 'rm -rf "$wheels"' EXIT
python3 -m pip wheel --quiet --no-deps --wheel-dir "$wheels" "$(dirname "$0")/.."
wheel=$(basename "$wheels"/*.whl)

tpu scp "$wheels/$wheel" "$name:"
tpu ssh "$name" --command="python3 -m venv fsljax-env && fsljax-env/bin/pip install --quiet './${wheel}[tpu]' \
  && fsljax-env/bin/pip install --quiet --force-reinstall --no-deps ./$wheel"
tpu ssh "$name" --command="fsljax-env/bin/fsljax run --distributed $(printf '%q ' "$@")"
