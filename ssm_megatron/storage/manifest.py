"""The sizes and checksums of a folder's files, recorded once they are on the disk and checked before they are used."""

import hashlib
import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ssm_megatron.errors import UserError
from ssm_megatron.storage.checksums import CheckedFile, Entry, check_size
from ssm_megatron.storage.files import reading, sync, write_file

MANIFEST = "manifest.json"
MANIFEST_VERSION = 2  # the first has no entry with blocks
OPTIMIZER = "optimizer"  # begins the keys of its state, and the names of the files that hold nothing else
METADATA = ".metadata"  # torch's index of a checkpoint, which can only be read whole
INDEX = "index.zip"  # ours, which is read a key at a time


def seal(path: Path) -> Entry:
    """For the process that wrote the file: on a shared file system no other can flush it."""
    sync(path)
    with path.open("rb") as file:
        return Entry(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def write_manifest(folder: Path, sealed: Mapping[str, Entry]) -> None:
    """Lists the files in `sealed`, and seals and lists all others in the folder."""
    entries = {path.name: seal(path) for path in folder.iterdir() if path.name not in sealed} | dict(sealed)
    files = {name: entries[name]._asdict() for name in sorted(entries)}
    write_file(folder / MANIFEST, json.dumps({"version": MANIFEST_VERSION, "files": files}, indent=1).encode())
    sync(folder / MANIFEST)
    sync(folder)


def has_manifest(folder: Path) -> bool:
    with reading(folder, MANIFEST):
        return (folder / MANIFEST).exists()


def read_manifest(folder: Path) -> dict[str, Entry]:
    """A folder with no manifest has no entries, and so passes every check."""
    if not has_manifest(folder):
        return {}
    with reading(folder, MANIFEST):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] > MANIFEST_VERSION:
            raise UserError(f"{folder / MANIFEST} has format {manifest['version']}, which needs a newer ssm-megatron")
        entries = {name: Entry(**entry) for name, entry in manifest["files"].items()}
        return {name: Entry(int(size), sha256, int(block)) for name, (size, sha256, block) in entries.items()}


def verify(folder: Path, *, tensors: bool = True, optimizer: bool = True) -> None:
    """Raises `DamagedError` unless the files are as listed.

    Without `tensors`, the large files are checked by size alone. Without `optimizer`, its files are left out.
    """
    entries = _listed(folder, optimizer)
    _check(folder, entries, lambda name: tensors or not _is_large(name, entries))


def verify_descriptions(folder: Path) -> None:
    """Only the small files, so that it costs the same however many ranks wrote the checkpoint."""
    entries = read_manifest(folder)
    _check(folder, {name: entry for name, entry in entries.items() if not _is_large(name, entries)}, lambda _: True)


def verify_share(folder: Path, rank: int, ranks: int, *, optimizer: bool = True) -> None:
    """This rank's share of what must precede loading: all but the blocks that a reader checks as it reads them."""
    entries = _listed(folder, optimizer)
    names = sorted(entries, key=lambda name: (bool(entries[name].block), -entries[name].size))  # for even shares
    _check(folder, {name: entries[name] for name in names[rank::ranks]}, lambda name: not entries[name].block)


def _listed(folder: Path, optimizer: bool) -> dict[str, Entry]:
    return {name: entry for name, entry in read_manifest(folder).items() if optimizer or not name.startswith(OPTIMIZER)}


def _is_large(name: str, entries: Mapping[str, Entry]) -> bool:
    return name.endswith(".distcp") or (name in (INDEX, METADATA) and INDEX in entries)


def _check(folder: Path, entries: Mapping[str, Entry], is_hashed: Callable[[str], bool]) -> None:
    def check(name: str) -> None:
        check_size(folder, name, entries[name])
        if is_hashed(name):
            CheckedFile(folder, name, entries[name]).check()

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(check, entries))
