#!/usr/bin/env bash
# Usage: stop.sh [--dry-run]
# Have the trainers save and exit, and wait for them. The TPU stays.

# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"
(($# == 0)) || misused

worker stop
