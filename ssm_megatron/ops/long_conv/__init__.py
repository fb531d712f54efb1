"""The causal convolution with any filter."""
