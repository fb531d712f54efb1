"""`torchrun ... launch/pretrain.py RECIPE [key=value ...]`, for clusters that want a script and not a module."""

import sys

from ssm_megatron_launch.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    main()
