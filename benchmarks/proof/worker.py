"""A pytest plug-in. A kernel's fault spoils the process's GPU context, so the worker ends and is replaced."""

import os

import torch


def pytest_runtest_teardown() -> None:
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
        torch.cuda.empty_cache()  # the workers share one GPU
