# yaml-language-server: $schema=recipe.schema.json
# tiny-mamba2's data, training and layouts, with LFM2's gated short convolutions, each followed by an MLP.
base: tiny-mamba2
model:
  layers: [short_conv, mlp, short_conv, mlp]
  mlp: {size: 256}
