#!/usr/bin/env bash
# Usage: logs.sh [--dry-run] [WORKER]
# Follow the trainer's output on all workers, or on the one with this number.

# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"
(($# <= 1)) || misused

on_workers "${1:-all}" tail -n 50 -F siglip/train.log
