#!/usr/bin/env bash
# Usage: launch.sh [--dry-run] CONFIG gs://WORKDIR [--any.config.key VALUE ...]
# Start or resume `siglip train` on every worker, and return. CONFIG is a shipped name, or a
# YAML file on this machine.

# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"
check_training_arguments "$@"

config=$1
if [[ -f $config ]]; then
  copy_to_workers "$config" siglip-config.yaml
  config=../siglip-config.yaml
fi
worker start "$config" --workdir "$2" --cluster.auto true "${@:3}"
