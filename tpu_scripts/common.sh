# shellcheck shell=bash
# Shared by the scripts beside it. Leaves their arguments in "$@", less --dry-run.
set -euo pipefail

POLL_SECONDS=${POLL_SECONDS:-60}
export DRY_RUN=${DRY_RUN:-0}

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }
die() { say "$@"; exit 1; }
dry() { [[ $DRY_RUN != 0 ]]; }

# The calling script's opening comment.
usage() { sed -n '2,/^$/s/^# \{0,1\}//p' "$0"; }
misused() { usage >&2; exit 1; }

require() {
  for setting; do
    [[ -n ${!setting:-} ]] || die "set $setting (see docs/clusters.md)"
  done
}

# Words as one line that any POSIX shell splits into the same words again.
quoted() {
  local word line='' quote="'" escaped_quote="'\\''"
  for word; do
    [[ $word =~ ^[A-Za-z0-9_./:=@,+-]+$ ]] || word=$quote${word//$quote/$escaped_quote}$quote
    line+=" $word"
  done
  printf '%s\n' "${line# }"
}

run() {
  if dry; then quoted "$@"; else "$@"; fi
}

tpus() {
  run gcloud compute tpus "$@" --zone="$ZONE" ${PROJECT:+"--project=$PROJECT"} --quiet
}

# on_workers WORKER WORD...: run a command in the home folder of one worker, or of "all".
on_workers() {
  tpus tpu-vm ssh "$TPU_NAME" --worker="$1" --command="$(quoted "${@:2}")"
}

# copy_to_workers FILE NAME: put a file in every worker's home folder.
copy_to_workers() {
  tpus tpu-vm scp "$1" "$TPU_NAME:$2" --worker=all
}

# Call the copy of worker.sh that setup.sh left on every worker.
worker() {
  on_workers all bash siglip-worker.sh "$@"
}

# The request's state, or nothing if there is none. (`describe` would fail alike for that and
# for a lost connection.)
request_state() {
  tpus queued-resources list --format='value(name.basename(),state.state)' |
    awk -v name="$TPU_NAME" '$1 == name { print $2 }'
}

check_training_arguments() {
  (($# >= 2)) || misused
  [[ -f $1 || $1 == gs://* || $1 != *.y*ml ]] || die "there is no file $1"
  [[ $2 == gs://?* ]] || die "WORKDIR must be a gs:// path: workers share no disk, and lose theirs"
}

for argument; do
  shift
  case $argument in
    --dry-run) DRY_RUN=1 ;;
    -h | --help) usage; exit ;;
    *) set -- "$@" "$argument" ;;
  esac
done
require TPU_NAME ZONE
