"""Compiles device.cpp against the installed torch, once, into a folder that git ignores."""

import functools
import hashlib
import os
import subprocess
from pathlib import Path

import torch

from support.downloads import made_once

_SOURCE = Path(__file__).with_name("device.cpp")


@functools.cache
def library():
    home = Path(torch.__file__).parent
    digest = hashlib.sha256(_SOURCE.read_bytes() + bytes(home)).hexdigest()[:12]

    def compile_into(folder):
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib"]
        files = [_SOURCE, "-lc10", "-ltorch_cpu", "-o", folder / "device.so"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, *files], check=True)

    return made_once(f"simulator/{torch.__version__}-{digest}", compile_into) / "device.so"
