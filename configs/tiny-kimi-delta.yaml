# yaml-language-server: $schema=recipe.schema.json
# tiny-mamba2's data, training and layouts, with Kimi Linear's mixers: Kimi Delta Attention and latent attention.
base: tiny-mamba2
model:
  layers: [gated_delta, mlp, attention, mlp]
  tie_embeddings: false
  gated_delta:
    key_heads: 4
    key_head_dim: 32
    value_head_dim: 32
    decay: channel
    decay_rank: 32
    gate: sigmoid
    gate_rank: 32
    norm_eps: 1.0e-5
  attention: {heads: 4, head_dim: 48, shared_key_dim: 16, value_dim: 32, kv_rank: 32, latent_norm_eps: 1.0e-6}
  mlp: {size: 256}
