#!/usr/bin/env bash
# Trains under Slurm, and requeues itself until the run has finished:
#
#   sbatch --nodes 4 --time 24:00:00 launch/slurm.sh RECIPE [key=value ...]
#
# Ten minutes before the time limit, Slurm sends SIGUSR1 to the agents. A step and a save must fit in that.
# A plain scancel, or a preemption, may leave only 30 seconds. So the run also saves every SAVE_MINUTES, by default 30,
# and this ends it after a save of any length: scancel --batch --signal=TERM JOB
#SBATCH --job-name=ssm-megatron
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if [[ -z ${SLURM_JOB_ID:-} ]]; then
    echo "error: submit this script with sbatch" >&2
    exit 2
fi
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# SIGTERM may reach this script alone. Ask the ranks to save, stay until they have, and leave the job's fate to Slurm.
trap 'terminated=1 interrupted=1; scancel --quiet --signal=USR1 "$SLURM_JOB_ID" || true' TERM

save_minutes=${SAVE_MINUTES-30}
# shellcheck disable=SC2016  # each task expands its own SLURM_NODEID
srun --kill-on-bad-exit=0 --wait=0 bash -c 'exec ssm-megatron launch --node-rank "$SLURM_NODEID" "$@"' agent \
    --nnodes "${#hosts[@]}" \
    --rdzv-endpoint "${MASTER_ADDR:-${hosts[0]}}:${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
    ${NPROC_PER_NODE:+--nproc-per-node "$NPROC_PER_NODE"} \
    ${save_minutes:+--save-minutes "$save_minutes"} \
    "$@" &
step=$! interrupted=1
while [[ -n $interrupted ]]; do  # bash runs a trap only between commands, or by cutting a wait short
    interrupted='' status=0
    wait "$step" || status=$?
done

# 75 means saved and stopped early. A failure is tried again, up to MAX_RESTARTS times in a row. A mistake (2) is not.
failures=slurm-$SLURM_JOB_ID.failures
if [[ $status == 0 || $status == 2 || $status == 75 ]]; then
    rm -f "$failures"
elif [[ -z ${terminated:-} ]]; then
    echo "$(date): status $status" >>"$failures"
fi
if [[ -z ${terminated:-} ]] && [[ $status == 75 || (-f $failures && $(wc -l <"$failures") -le ${MAX_RESTARTS:-3}) ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
