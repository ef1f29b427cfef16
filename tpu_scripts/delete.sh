#!/usr/bin/env bash
# Usage: delete.sh [--dry-run]
# Delete the TPU and its request. Run folders on gs:// stay.

# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"
(($# == 0)) || misused

tpus queued-resources delete "$TPU_NAME" --force
