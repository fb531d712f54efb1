"""Other checkpoint formats, each a table in `families/`. `ssm_megatron_launch.convert` is the way in.

A reader gives a `Fetcher` of the weights that `blocks.py` names, and a writer asks it for one at a time.
"""
