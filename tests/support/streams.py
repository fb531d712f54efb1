"""Reads a model's residual stream. Ranks import this, so it leaves transformers alone."""

import torch

from ssm_megatron_launch import load_model


def streams(folders, tokens):
    """By folder, what reaches the last norm in bfloat16: for a prompt, and then for one more token from the cache."""
    found = []
    for folder in folders:
        with load_model(folder, precision="bf16") as model:
            seen, cache = [], model.new_cache(1)
            model.module.decoder.final_norm.register_forward_pre_hook(lambda _, inputs, to=seen: to.append(inputs[0]))
            for piece in tokens.split([tokens.shape[1] - 1, 1], 1):
                model(piece, cache)
            found.append(torch.cat(seen).transpose(0, 1))
    return found
