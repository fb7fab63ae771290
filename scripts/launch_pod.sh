#!/usr/bin/env bash
# Installs this checkout on every host of a TPU VM or pod slice, and starts `fsljax run` there in the background.
#
#   scripts/launch_pod.sh TPU_NAME ZONE --config cosoc --data gs://BUCKET/mini --workdir gs://BUCKET/runs/cosoc
#   scripts/launch_pod.sh TPU_NAME ZONE follow    # shows the log until the run ends; Ctrl-C leaves it running
#   scripts/launch_pod.sh TPU_NAME ZONE stop      # saves and stops; launching again resumes
#
# Run it where gcloud is signed in. Files given to --config, --plugin, --labels, --config.init and
# --config.cos.backbone are copied to the hosts, and so are HF_TOKEN and TFDS_DATA_DIR if they are set.
# --requirements FILE names a pip requirements file, for packages that your plugins or config import.
set -euo pipefail
[[ $# -ge 3 ]] || { sed -n '2,10s/^#//p' "$0" >&2; exit 2; }
name=$1 zone=$2 scripts=$(dirname "$0")
shift 2

tpu() { gcloud compute tpus tpu-vm "$@" --zone="$zone" --worker=all; }
# Only words of our own go through the hosts' shells. The user's arguments travel in a file.
on_hosts() { tpu ssh "$name" --command="bash fsljax-host.sh $*"; }
refuse() { printf 'launch_pod: %s\n' "$*" >&2; exit 1; }

case $1 in
  follow | stop) on_hosts "$1"; exit ;;
  -*) ;;
  *) refuse "Unknown action $1. Give follow, stop, or the flags of fsljax run." ;;
esac

umask 077 # The bundle may hold a token.
staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT
bundle=$staging/bundle
mkdir -p "$bundle/source" "$bundle/inputs"

# Each of these three copies what $value names, and points $value to the copy.
send_code() {
  local folder file there
  folder=$(CDPATH='' cd -- "$(dirname -- "$value")" && pwd -P)
  there=inputs/$(printf %s "$folder" | cksum | cut -d ' ' -f 1)
  mkdir -p "$bundle/$there"
  for file in "$folder"/*.py; do # It may import the files beside it.
    if [[ -f $file ]]; then cp -f "$file" "$bundle/$there/"; fi
  done
  cp -f -- "$value" "$bundle/$there/"
  value=$there/${value##*/}
}
send_as() { # A run records this path, so it must not depend on where the launch came from.
  local there=inputs/$1/$(basename -- "$value")
  rm -rf "$bundle/inputs/$1"
  mkdir "$bundle/inputs/$1"
  cp -RL -- "$value" "$bundle/$there"
  value=$there
}
send_labels() { # A name that is no file here is left for the hosts to find in the data set's folder.
  local names=("$value") sent=() IFS=,
  [[ -f $value ]] || read -ra names <<<"$value"
  for value in "${names[@]}"; do
    if [[ -f $value ]]; then echo "Copying the labels in $value to the hosts." >&2; send_as "labels-${#sent[@]}"; fi
    sent+=("$value")
  done
  value=${sent[*]-}
}

arguments=() workdir=
while [[ $# -gt 0 ]]; do
  flag=${1%%=*}
  case $flag in
    --config | --plugin | --requirements | --labels | --config.data.labels | --config.init | --config.cos.backbone) ;;
    --data | --config.data.path | --workdir) ;;
    *) arguments+=("$1"); shift; continue ;;
  esac
  if [[ $1 == *=* ]]; then value=${1#*=}; else [[ $# -ge 2 ]] || refuse "$flag needs a value."; shift; value=$1; fi
  shift
  case $flag in
    --data | --config.data.path | --workdir) ;; # These are on the hosts, in whose home ~ lies.
    *) [[ $value != '~/'* ]] || value=$HOME/${value#'~/'} ;;
  esac
  case $flag in
    --config)
      file=${value%%:*} preset=${value#"${value%%:*}"}
      if [[ -f $file ]]; then value=$file; send_code; value+=$preset; fi ;;
    --plugin) if [[ -f $value ]]; then send_code; else refuse "There is no plugin $value."; fi ;;
    --requirements)
      [[ -f $value ]] || refuse "There is no requirements file $value."
      { cat -- "$value"; echo; } >>"$bundle/requirements.txt"
      continue ;;
    --labels | --config.data.labels) send_labels ;;
    --config.init) if [[ -e $value ]]; then send_as weights; fi ;;
    --config.cos.backbone) if [[ -e $value ]]; then send_as cos-weights; fi ;;
    --workdir) workdir=$value ;;
    *) if [[ $value != /* && $value != scenes && -e $value ]]; then
        refuse "The hosts cannot see $value. Put it in a bucket: fsljax data pack DATA gs://BUCKET/NAME."
      fi ;;
  esac
  arguments+=("$flag=$value")
done
[[ $workdir == *://* ]] ||
  echo "Warning: a pod's hosts must share the run's folder, and a VM's disk goes with it. Give --workdir gs://..." >&2

printf '%s\0' "${arguments[@]}" >"$bundle/arguments"
: >>"$bundle/requirements.txt"
for variable in HF_TOKEN TFDS_DATA_DIR; do
  if [[ -n ${!variable-} ]]; then
    echo "Passing $variable on to the hosts." >&2
    printf 'export %s=%q\n' "$variable" "${!variable}"
  fi
done >"$bundle/environment"
tar -C "$scripts/.." --exclude __pycache__ -cf - pyproject.toml README.md LICENSE fsljax configs | tar -C "$bundle/source" -xf -
launch=$(date -u +%Y%m%d-%H%M%S)-$$
COPYFILE_DISABLE=1 tar -C "$bundle" -cf "$staging/fsljax-$launch.tar" .
cp "$scripts/pod_host.sh" "$staging/fsljax-host.sh"

tpu scp "$staging/fsljax-$launch.tar" "$staging/fsljax-host.sh" "$name:"
# Two steps, since a host waits only five minutes for the others, and none should start if one cannot.
on_hosts install "$launch"
on_hosts start "$launch"
printf 'Started. It goes on without this terminal.\n  To see the log:    %q %q %q follow\n' "$0" "$name" "$zone"
printf '  To save and stop:  %q %q %q stop\n' "$0" "$name" "$zone"
