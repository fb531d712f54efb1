"""What tests fetch or build once, in folders that git ignores."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from filelock import FileLock

_ROOT = Path(__file__).parents[2]


def made_once(name, fill):
    """The folder that `fill(folder)` has filled. It is whole or absent, whoever else asks for it at the time."""
    folder = _ROOT / f".venv-{name}"
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=_ROOT, prefix=".venv-") as scratch:
            if not folder.exists():
                (files := Path(scratch, "files")).mkdir()
                fill(files)
                files.rename(folder)
    return folder


def unpacked_wheel(package, version, endings):
    """The files of a wheel whose names have these endings. It is not installed, and nothing in it is run."""

    def unpack(folder):
        wanted = ["--no-deps", "--only-binary=:all:", "--python-version=3.11", f"{package}=={version}"]
        pip = [sys.executable, "-E", "-m", "pip"]  # -E, or it would start a simulated device and ask for this wheel
        subprocess.run([*pip, "download", "-q", "-d", folder.parent, *wanted], check=True)
        with zipfile.ZipFile(next(folder.parent.glob("*.whl"))) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(endings)])

    return made_once(f"{package}-{version}", unpack)
