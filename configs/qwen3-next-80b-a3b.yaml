# yaml-language-server: $schema=recipe.schema.json
# The shape of Qwen3-Next 80B-A3B, without its layer for multi-token prediction. Give it data.path.
model:
  layers: GEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*E
  hidden_size: 2048
  vocab_size: 151936
  tie_embeddings: false
  norm_eps: 1e-6
  norm_zero_centered: true
  gated_delta: {key_heads: 16, value_heads: 32, key_head_dim: 128, value_head_dim: 128}
  attention:
    {heads: 16, kv_heads: 2, head_dim: 256, output_gate: true, qk_norm: head, rope_fraction: 0.25, rope_base: 1e7}
  # The balancing weight is the config's 0.001, times top_k, over the 48 layers of experts.
  moe: {experts: 512, top_k: 10, size: 512, shared_size: 512, shared_gate: true, aux_loss_weight: 2.0833e-4}
# The experts are too narrow to gain from TP. Each node of eight GPUs holds those of one stage, so tokens stay within it.
parallel: {pipeline: 3, data: 32, expert: 8}
data: {tokenizer: Qwen/Qwen3-Next-80B-A3B-Instruct, sequence_length: 4096, validation_fraction: 0.001}
training:
  {steps: 100000, global_batch_size: 1024, lr: 3e-4, warmup_fraction: 0.01, precision: bf16,
   validate_every: 1000, validation_samples: 1024}
