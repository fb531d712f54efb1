# yaml-language-server: $schema=../../configs/recipe.schema.json
# tiny-mamba2's data and training, with this package's layer.
base: tiny-mamba2
output: runs/min-gru
model:
  layers: [min_gru, mlp, min_gru, mlp]
  min_gru: {expand: 2}
