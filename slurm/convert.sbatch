#!/bin/bash
# One conversion with no manifest. Its words are those of `ckptjobs`, which must be on PATH:
#
#   sbatch --partition=cpu slurm/convert.sbatch fsdp-to-hf --input-dir RUN --origin-hf-dir BASE --output-dir OUT
#
#SBATCH --job-name=ckptjobs
#SBATCH --cpus-per-task=8
#SBATCH --mem=8G
#SBATCH --time=1:00:00
#SBATCH --output=ckptjobs-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --signal=B:USR2@90

# Near the time limit, go back into the queue, up to three times. The files that were finished are kept.
trap '[ "${SLURM_RESTART_COUNT:-0}" -lt 3 ] && scontrol requeue "$SLURM_JOB_ID"' USR2

ckptjobs "$@" &
# A signal ends `wait` early, so wait again while the conversion lives.
until wait $!; status=$?; ! kill -0 $! 2>/dev/null; do :; done
exit "$status"
