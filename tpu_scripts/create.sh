#!/usr/bin/env bash
# Usage: create.sh [--dry-run]
# Queue a request for a TPU and wait until it is granted. A request that is already there is
# waited for; one that was preempted or has failed is replaced.
# Settings: ACCELERATOR_TYPE, SPOT=1, RUNTIME_VERSION, CREATE_FLAGS.

# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"
(($# == 0)) || misused
require ACCELERATOR_TYPE

case $ACCELERATOR_TYPE in
  v6e-*) runtime=v2-alpha-tpuv6e ;;
  v5p-*) runtime=v2-alpha-tpuv5 ;;
  v5litepod-*) runtime=v2-alpha-tpuv5-lite ;;
  v[234]-*) runtime=tpu-ubuntu2204-base ;;
  *) require RUNTIME_VERSION ;;
esac
read -ra flags <<<"--node-id=$TPU_NAME --accelerator-type=$ACCELERATOR_TYPE ${CREATE_FLAGS:-}"
flags+=(--runtime-version="${RUNTIME_VERSION:-$runtime}")
case ${SPOT:-0} in
  0) ;;
  1) flags+=(--spot) ;;
  *) die "SPOT must be 0 or 1, not $SPOT" ;;
esac

state=$(dry || request_state)
while [[ $state == SUSPENDING || $state == DELETING ]]; do
  sleep "$POLL_SECONDS"
  state=$(request_state)
done
if [[ $state == SUSPENDED || $state == FAILED ]]; then
  "$(dirname "$0")/delete.sh"
  state=
fi
[[ -n $state ]] || tpus queued-resources create "$TPU_NAME" "${flags[@]}"
dry && exit

while :; do
  state=$(request_state) || state=unknown
  say "$TPU_NAME is ${state:-gone}"
  case $state in
    ACTIVE) exit ;;
    FAILED | SUSPENDED | '') die "the request was not granted; run this again to replace it" ;;
  esac
  sleep "$POLL_SECONDS"
done
