#!/usr/bin/env bash
# Usage: setup.sh [--dry-run]
# Install siglip_jax on every worker: this checkout as it stands, or GIT_URL if that is set.

# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"
(($# == 0)) || misused
scripts=$(dirname "$0")

copy_to_workers "$scripts/worker.sh" siglip-worker.sh
if [[ -n ${GIT_URL:-} ]]; then
  worker install "git+${GIT_URL#git+}"
else
  scratch=$(mktemp -d)
  trap 'rm -r "$scratch"' EXIT
  run tar -czf "$scratch/source.tar.gz" -C "$scripts/.." --exclude=__pycache__ \
    pyproject.toml README.md LICENSE siglip_jax configs
  copy_to_workers "$scratch/source.tar.gz" siglip-source.tar.gz
  worker install
fi
