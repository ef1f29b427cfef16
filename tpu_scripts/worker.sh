#!/usr/bin/env bash
# The part that runs on each TPU worker. It keeps everything in ~/siglip.
set -euo pipefail
mkdir -p ~/siglip
cd ~/siglip

# The lock is held for as long as the trainer lives, and so cannot outlast a crash or a reboot.
running() { ! flock --shared --nonblock lock true; }

refuse_if_running() {
  if running; then
    echo "a trainer is running on $HOSTNAME; end it with stop.sh first" >&2
    exit 1
  fi
}

install() {
  refuse_if_running
  rm -rf source installed
  if (($# == 0)); then
    mkdir source
    tar -xzf ../siglip-source.tar.gz -C source
  fi
  # uv brings a Python of its own: the TPU images' is too old.
  [[ -x tools/bin/uv ]] || python3 -m pip install --quiet --target tools uv
  [[ -d venv ]] || tools/bin/uv venv --python 3.12 venv
  tools/bin/uv pip install --python venv --reinstall-package siglip-jax \
    "siglip-jax[tpu] @ ${1:-file://$PWD/source}"
  touch installed
}

start() {
  refuse_if_running
  exec 9>lock
  flock --wait 10 9
  rm -f pid outcome stopped
  (
    trap '' HUP
    venv/bin/siglip train "$@" 9>&- &
    echo $! >pid
    wait $! && echo 'exit 0' >outcome || echo "exit $?" >outcome
  ) >>train.log 2>&1 </dev/null &
  until [[ -s pid ]] || ! kill -0 $! 2>/dev/null; do sleep 0.1; done
}

stop() {
  running || return 0
  touch stopped
  kill -TERM "$(<pid)" || true
  # A trainer whose peers are gone cannot save, and would wait for ever.
  flock --shared --wait 600 lock true || kill -KILL "$(<pid)"
  flock --shared lock true
}

status() {
  if [[ ! -e installed ]]; then
    echo new
  elif running; then
    echo running
  elif [[ -e stopped ]]; then
    echo stopped
  else
    cat outcome 2>/dev/null || echo idle
  fi
}

"$@"
