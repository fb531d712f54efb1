# yaml-language-server: $schema=recipe.schema.json
# tiny-mamba2's data, training and layouts, with Mamba-3 layers. model.mamba3.rank=4 makes them MIMO.
base: tiny-mamba2
model:
  layers: [mamba3, mamba3]
  mamba3: {state_size: 32, head_dim: 32}
