# yaml-language-server: $schema=recipe.schema.json
# tiny-mamba2's data, training and layouts, with a layer of experts after each mixer.
# Its shapes also allow 1, 2 and 4 expert ranks, PP up to 4, and two virtual stages on each of two ranks.
base: tiny-mamba2
model:
  layers: [mamba2, moe, mamba2, moe]
  moe: {experts: 4, top_k: 2, size: 64}
parallel: {sequence: true}  # which experts need under TP
