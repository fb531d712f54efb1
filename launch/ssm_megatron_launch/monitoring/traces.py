"""Traces of chosen steps, by torch's profiler."""

import contextlib
import gzip
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from ssm_megatron.storage.files import superseded, writing


@contextlib.contextmanager
def traced(folder: Path, step: int, rank: int) -> Iterator[None]:
    profiler = torch.profiler.profile(record_shapes=True)
    with profiler, torch.profiler.record_function(f"step {step}"):
        yield
    path = folder / "profiles" / f"step-{step:08d}-rank-{rank}.pt.trace.json.gz"
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
            plain, packed = Path(scratch, path.stem), Path(scratch, path.name)
            profiler.export_chrome_trace(str(plain))
            if not plain.exists():  # the profiler gives the file its name once it is whole, and only logs a failure
                raise OSError("torch's profiler failed to export it; the disk may be full")
            with plain.open("rb") as source, gzip.open(packed, "wb", compresslevel=3) as target:
                shutil.copyfileobj(source, target)
            if path.exists():
                path.rename(superseded(path, folder))
            packed.rename(path)
