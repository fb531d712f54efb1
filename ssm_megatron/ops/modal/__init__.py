"""Hyena's long convolution with a sum of exponentials."""
