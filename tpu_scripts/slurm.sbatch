#!/usr/bin/env bash
# Usage: sbatch [--nodes N ...] slurm.sbatch CONFIG WORKDIR [--any.config.key VALUE ...]
#        bash slurm.sbatch --dry-run CONFIG WORKDIR ...
# Train on GPUs, with `siglip` on the PATH and WORKDIR on a shared file system. Five minutes before
# its time is up the job saves, and queues itself again.
#
# JAX gives each Slurm task one GPU, so keep the two counts per node equal.
#SBATCH --job-name=siglip
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=12
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

dry_run=0
if [[ ${1:-} == --dry-run ]]; then
  dry_run=1
  shift
fi
if (($# < 2)) || [[ $2 == *://* ]]; then
  echo "usage: sbatch slurm.sbatch CONFIG WORKDIR [OPTION...], WORKDIR being a shared folder" >&2
  exit 1
fi

train=(srun --kill-on-bad-exit=1 siglip train "$1" --workdir "$2" --cluster.auto true "${@:3}")
if ((dry_run)); then
  echo "${train[@]@Q}"
  exit
fi
"${train[@]}"
[[ -e $2/report.html ]] || scontrol requeue "$SLURM_JOB_ID"
