#!/bin/sh
# SLURM: runs one sweep on a Ray cluster of its own, on all the nodes of the job. Submit it from your project's folder:
#   sbatch --nodes 4 --gpus-per-node 1 --cpus-per-task 8 --mem 32G --time 2:00:00 clusters/slurm.sbatch JOB
# It takes the arguments of `raydp sweep`, and exits with its status. See docs/slurm.md.
#
#SBATCH --job-name=raydp
#SBATCH --ntasks-per-node=1
# The sweep is stopped a minute or two before the time limit, while its Ray is still up.
#SBATCH --signal=B:TERM@60
# A job that is requeued, by you or by SLURM, resumes its sweep and adds to its log.
#SBATCH --requeue
#SBATCH --open-mode=append

PATH=$PATH:$PWD/.venv/bin  # where `make install` puts raydp
command -v raydp >/dev/null || { echo "raydp is not on PATH. Activate its environment, and submit again." >&2; exit 2; }
exec raydp sweep --address slurm "$@"
