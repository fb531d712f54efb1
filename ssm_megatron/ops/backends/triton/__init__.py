"""Triton kernels for GPUs and NPUs, which also run on the CPU in Triton's interpreter."""
