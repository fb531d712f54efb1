"""Adapts Megatron to each kind of device. The module named after a device type lists what it needs in `patches()`."""
