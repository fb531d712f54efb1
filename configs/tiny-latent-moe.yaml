# yaml-language-server: $schema=recipe.schema.json
# tiny-moe with latent experts, a gated shared expert, and one depth of multi-token prediction.
base: tiny-moe
model:
  moe: {latent_size: 32, shared_size: 64, shared_gate: true}
  prediction: {depth: 1}
