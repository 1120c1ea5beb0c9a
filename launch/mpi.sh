#!/usr/bin/env bash
# mpi.sh HOSTFILE CONFIG [key=value ...]
# Trains under Open MPI 4 or 5, with one process for each slot. SIGTERM or Ctrl-C makes the job save and exit.
set -u

hostfile=${1:?usage: mpi.sh HOSTFILE CONFIG [key=value ...]} config=${2:?usage: mpi.sh HOSTFILE CONFIG [key=value ...]}
shift 2

# Rank 0 listens on the first host. A job on one host stays on loopback.
mapfile -t hosts < <(awk '{ sub(/[#\r].*/, "") } NF && !seen[$1]++ { print $1 }' "$hostfile")
if ((${#hosts[@]} > 1)); then
    export HOTSPA_COORDINATOR=${HOTSPA_COORDINATOR:-${hosts[0]#*@}:29500}
fi

passed=()
for name in $(compgen -e | grep -E '^(HOTSPA_|JAX_|XLA_|NCCL_|HF_|(PYTHON|LD_LIBRARY_)?PATH$)'); do
    passed+=(-x "$name")
done

# mpirun does not survive losing its output, as when Ctrl-C ends a `tee` after this script.
relay() {
    trap "" TERM INT HUP
    cat || cat >/dev/null
}
exec > >(relay) 2> >(relay >&2)

# On SIGTERM or SIGINT mpirun kills its processes within a second, so it gets neither, but SIGUSR1 to pass on.
# And it would bind each process to one core, which JAX's threads would have to share.
setsid mpirun --hostfile "$hostfile" --bind-to none "${passed[@]}" \
    "${PYTHON:-python3}" -m hotspa_jax train --config "$config" "$@" &
job=$!
trap 'kill -USR1 "$job"; interrupted=yes' TERM INT HUP
interrupted=yes
while [[ $interrupted == yes ]]; do
    interrupted=no
    wait "$job"
    status=$?
done
exit "$status"
