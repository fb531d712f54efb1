# yaml-language-server: $schema=recipe.schema.json
# tiny-mamba2's data, training and layouts, with attention that has an output gate and QK norms. The first layer has a
# window, the second norms its output, and all norms multiply by 1 + weight.
base: tiny-mamba2
model:
  layers: [attention, mlp, attention, mlp]
  norm_zero_centered: true
  attention:
    heads: 4
    kv_heads: 2
    rope_fraction: 0.25
    output_gate: true
    qk_norm: head
    window: [32, null]
    norm_position: [before, after]
  mlp: {size: 256}
