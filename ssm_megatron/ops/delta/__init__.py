"""The delta rule of DeltaNet, Gated DeltaNet and Kimi Delta Attention, and its decode step."""
