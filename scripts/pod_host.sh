#!/usr/bin/env bash
# What launch_pod.sh does on each host, all within ~/fsljax-pod: install LAUNCH, start LAUNCH, follow, stop.
# When a connection drops, gcloud sends its command again, so each is safe to repeat, even while it runs.
set -euo pipefail
action=$1 launch=${2-}
mkdir -p ~/fsljax-pod/logs
cd ~/fsljax-pod

refuse() { printf '%s: %s\n' "$HOSTNAME" "$*" >&2; exit 1; }
running() { ! flock --shared --nonblock run.lock true; } # The kernel drops the lock with the run.
installed() { [[ -f installed && $(<installed) == "$launch" ]]; }
take_turn() { exec 9>launch.lock; flock 9; }

install() {
  take_turn
  if installed; then return; fi
  if running; then
    rm -f ~/"fsljax-$launch.tar"
    refuse "A run is going on. Wait for it, or use launch_pod.sh TPU_NAME ZONE stop."
  fi
  rm -rf installed source inputs
  chmod 600 ~/"fsljax-$launch.tar" # It may hold a token.
  tar -xf ~/"fsljax-$launch.tar"
  # The image's Python is too old for fsljax, but it can fetch uv, which brings another.
  tools/bin/uv --version &>/dev/null || python3 -m pip install --quiet --upgrade --target tools uv
  tools/bin/uv venv --quiet --allow-existing --managed-python --python 3.11 env
  tools/bin/uv pip install --quiet --python env --reinstall-package fsljax --requirements requirements.txt \
    './source[tpu,excel,heic,parquet,tfds]'
  source ./environment
  mapfile -d '' arguments <arguments
  env/bin/fsljax run --print-config "${arguments[@]}" >/dev/null # A mistyped flag shows now, not in the log.
  echo "$launch" >installed
  rm ~/"fsljax-$launch.tar"
}

start() {
  take_turn
  if [[ -e logs/$launch.log ]]; then return; fi
  installed || refuse "Another launch has replaced this one."
  mapfile -d '' arguments <arguments
  source ./environment
  # Without this, systemd may delete the input workers' shared memory once the last SSH session has ended.
  loginctl --no-ask-password enable-linger &>/dev/null || true
  exec 8>run.lock
  flock 8
  ln -sf "logs/$launch.log" run.log
  rm -f pid
  # The outer shell outlives a shutdown's signals, to note how the run ended.
  setsid bash -c '
    trap : TERM HUP
    (echo $BASHPID >pid; exec env/bin/fsljax run --distributed "$@")
    echo "fsljax ended with status $? on $HOSTNAME."' fsljax "${arguments[@]}" \
    </dev/null &>"logs/$launch.log" 9>&- &
  for _ in {1..100}; do [[ -s pid ]] && return; sleep 0.1; done
  refuse "The run did not start. See $PWD/run.log."
}

follow() {
  [[ -e run.log ]] || refuse "Nothing has been launched here."
  flock --shared run.lock true & # Ends with the run.
  tail -n 100 --follow --sleep-interval 0.2 --pid $! run.log
}

stop() {
  if running; then kill -TERM "$(<pid)" 2>/dev/null || true; fi
  flock --shared --timeout 300 run.lock true ||
    refuse "The run has not stopped in five minutes. To end it unsaved, run there: kill -KILL $(<pid)"
  echo "$HOSTNAME: no run is going on."
}

case $action in
  install | start | follow | stop) "$action" ;;
  *) refuse "Unknown action $action." ;;
esac
