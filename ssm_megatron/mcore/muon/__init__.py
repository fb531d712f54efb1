"""Muon for a model's matrices, on the shards of Megatron's distributed optimizer."""

from ssm_megatron.mcore.muon.sharded import ShardedMuon

__all__ = ["ShardedMuon"]
