#!/usr/bin/env bash
# Trains on a fixed set of nodes, with torchrun's static rendezvous. On each node:
#
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/torchrun.sh RECIPE [key=value ...]
#
# MASTER_ADDR is node 0's address. NPROC_PER_NODE is by default one rank for each device.
# Exits with 0 when finished, 75 when saved and stopped early, 2 on a mistake and 1 on a failure.
set -euo pipefail

nodes=${NNODES:-1}
if [[ $nodes != 1 && (-z ${NODE_RANK:-} || -z ${MASTER_ADDR:-}) ]]; then
    echo "error: NNODES=$nodes needs NODE_RANK and MASTER_ADDR" >&2
    exit 2
fi

# exec, so that a signal to this script reaches the agent, which has the ranks save.
exec ssm-megatron launch \
    --nnodes "$nodes" \
    --node-rank "${NODE_RANK:-0}" \
    --rdzv-endpoint "${MASTER_ADDR:-127.0.0.1}:${MASTER_PORT:-29500}" \
    --max-restarts "${MAX_RESTARTS:-0}" \
    ${NPROC_PER_NODE:+--nproc-per-node "$NPROC_PER_NODE"} \
    ${SAVE_MINUTES:+--save-minutes "$SAVE_MINUTES"} \
    "$@"
