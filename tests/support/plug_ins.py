"""Packages that add kinds of layer, kept in a folder of their own. They count as installed while it is on the path."""

import shutil
import subprocess
import sys
import tempfile


def install(site, project):
    """With pip, from a copy, since a build leaves files in the project."""
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(project, f"{folder}/project", ignore=shutil.ignore_patterns("build", "*.egg-info"))
        options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", site]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, copy], check=True)


def write_package(site, name, source, **entries):
    """The files that pip leaves of a package with one module. Each entry names a kind and its class."""
    metadata = site / f"{name}-1.dist-info"
    metadata.mkdir(parents=True)
    (site / f"{name}.py").write_text(source)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    lines = [f"{kind} = {name}:{value}\n" for kind, value in entries.items()]
    (metadata / "entry_points.txt").write_text("".join(["[ssm_megatron.layers]\n", *lines]))
