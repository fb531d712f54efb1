"""`python -m benchmarks.checkpoints`: what saving, resuming and converting cost a rank. It needs Linux."""
