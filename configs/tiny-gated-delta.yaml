# yaml-language-server: $schema=recipe.schema.json
# tiny-mamba2's data, training and layouts, with Gated DeltaNet layers.
base: tiny-mamba2
model:
  layers: [gated_delta, gated_delta]
  gated_delta: {key_heads: 2, value_heads: 4, key_head_dim: 32, value_head_dim: 64}
