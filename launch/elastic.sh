#!/usr/bin/env bash
# Trains on nodes that may come and go, with torchrun's elastic rendezvous. On each node:
#
#   NNODES=2:4 MASTER_ADDR=node0 launch/elastic.sh RECIPE [key=value ...]
#
# After a failure, or when a node joins, the ranks start again from the last checkpoint, and parallel.data follows
# their number. MASTER_ADDR is one of the nodes. It hosts the rendezvous, so the job does not outlive it.
# Exits with 0 when finished, 75 when saved and stopped early, 2 on a mistake and 1 on a failure.
set -euo pipefail

if [[ -z ${NNODES:-} || -z ${MASTER_ADDR:-} ]]; then
    echo "error: set NNODES, such as 4 or 2:4, and MASTER_ADDR" >&2
    exit 2
fi

exec ssm-megatron launch \
    --nnodes "$NNODES" \
    --rdzv-endpoint "$MASTER_ADDR:${MASTER_PORT:-29500}" \
    --max-restarts "${MAX_RESTARTS:-10}" \
    ${NPROC_PER_NODE:+--nproc-per-node "$NPROC_PER_NODE"} \
    ${SAVE_MINUTES:+--save-minutes "$SAVE_MINUTES"} \
    "$@"
