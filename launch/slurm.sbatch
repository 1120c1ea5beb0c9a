#!/usr/bin/env bash
# sbatch [--nodes=4 --time=...] launch/slurm.sbatch CONFIG [key=value ...]
# Ten minutes before the time limit the job saves, and goes back into the queue to resume from there.
# For one process a GPU, add --ntasks-per-node=8.
#SBATCH --job-name=hotspa
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

config=${1:?usage: sbatch slurm.sbatch CONFIG [key=value ...]}
shift

# scancel signals the job's tasks, and not this script.
signalled=no
trap 'signalled=yes interrupted=yes; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# In the background, because a shell runs no trap while it waits for a command in the foreground.
srun --kill-on-bad-exit=1 "${PYTHON:-python3}" -m hotspa_jax train --config "$config" "$@" &
step=$!
interrupted=yes
while [[ $interrupted == yes ]]; do  # a signal ends the wait, but not the step
    interrupted=no
    wait "$step"
    status=$?
done

# Not after a failure, which would repeat, nor after a user's scancel, which sends no USR1.
if [[ $signalled == yes ]] && ((status == 0)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
