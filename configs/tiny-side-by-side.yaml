# yaml-language-server: $schema=recipe.schema.json
# tiny-mamba2's data, training and layouts, with Falcon-H1's blocks: Mamba-2 beside attention, and then an MLP.
base: tiny-mamba2
model:
  layers: [side_by_side, mlp, side_by_side, mlp]
  side_by_side:
    mamba2: {state_size: 32, head_dim: 32, expand: 1}
    attention: {heads: 4, kv_heads: 2, rope_fraction: 1}
  mlp: {size: 256}
