"""The SwiGLU gate."""
