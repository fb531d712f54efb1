"""What the operators' kernels share. No backend communicates with other ranks."""
