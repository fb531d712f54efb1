# yaml-language-server: $schema=recipe.schema.json
# The shape and the multipliers of TII's Falcon-H1 0.5B. Give it data.path.
model:
  layers: P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-P-
  hidden_size: 1024
  vocab_size: 32784
  tie_embeddings: false
  embedding_multiplier: 5.656854249492381
  logits_divisor: 25.6
  side_by_side:
    mamba2:
      state_size: 128
      head_dim: 64
      expand: 1.5
      norm: "off"
      in_proj_multipliers: [0.3535533905932738, 0.25, 0.3535533905932738, 0.5, 0.3535533905932738]
    # The scale is the keys' multiplier, 0.390625, over the root of the head size.
    attention: {heads: 8, kv_heads: 2, head_dim: 64, scale: 0.048828125, rope_fraction: 1, rope_base: 1e11}
    mamba2_in_multiplier: 1.25
    mamba2_out_multiplier: 0.23570226039551587
    attention_out_multiplier: 0.9375
  mlp: {size: 2048, gate_multiplier: 0.8838834764831844, output_multiplier: 0.5859375}
data: {tokenizer: tiiuae/Falcon-H1-0.5B-Base, sequence_length: 4096, validation_fraction: 0.001}
training:
  {steps: 100000, global_batch_size: 256, lr: 1e-3, warmup_fraction: 0.01, precision: bf16,
   validate_every: 1000, validation_samples: 1024}
