"""Chunked matrix products in plain torch, for any device. Each backward recomputes from the inputs."""
