"""What the tuner of `backends.triton.tuning` has chosen, and where that is kept. This needs no Triton."""

import contextlib
import hashlib
import json
import logging
import os
import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ssm_megatron.errors import SettingsError

VARIABLE = "SSM_MEGATRON_TUNING"
VERSION = 1

Candidate = dict[str, Any]
Choice = dict[str, Candidate]
Key = tuple[str, str]

logger = logging.getLogger("ssm_megatron.tuning")
outcomes = logger.getChild("outcomes")


@dataclass(frozen=True)
class Record:
    setting: str  # the kind of GPU, and the versions of Triton and of the kernels
    shape: str
    choice: Choice
    rejected: list[str]  # candidates, each with its fault

    @property
    def key(self) -> Key:
        return self.setting, self.shape

    @property
    def name(self) -> str:
        return name_of(self.key)

    def describe(self) -> str:
        return f"{self.shape}: {'; '.join(describe(*part) for part in self.choice.items())}"


@dataclass
class Policy:
    """How this process chooses. It must not change between a call's forward and its backward."""

    enabled: bool = True
    pinned_to: Path | None = None
    pinned: dict[Key, Record] = field(default_factory=dict)
    resumed: dict[Key, Record] = field(default_factory=dict)
    used: dict[Any, Record] = field(default_factory=dict)  # by device and class of shape


_policy: Policy | None = None


def policy() -> Policy:
    return _policy or configure(None)


def configure(tuning: bool | str | None) -> Policy:
    """On, off, or the path of choices to pin. None reads the environment."""
    global _policy
    _policy = parse(tuning)
    return _policy


def parse(tuning: bool | str | None) -> Policy:
    source = VARIABLE if tuning is None else "kernels.tuning"
    tuning = os.environ.get(VARIABLE) or True if tuning is None else tuning
    if isinstance(tuning, bool) or tuning in ("on", "off"):
        return Policy(enabled=tuning in (True, "on"))
    path = Path(tuning).expanduser()
    try:
        files = sorted(path.glob("*.json")) if path.is_dir() else [path]
        records = [record for file in files for record in loads(file.read_text())]
    except (OSError, ValueError) as error:
        raise SettingsError(f"{source} must be on, off, or the path of stored choices, not {tuning}: {error}") from None
    return Policy(pinned_to=path, pinned={record.key: record for record in records})


def describe(part: str, candidate: Candidate) -> str:
    return " ".join([part, *(f"{name}={value}" for name, value in candidate.items())])


def name_of(key: Key) -> str:
    return hashlib.sha256(json.dumps([VERSION, *key]).encode()).hexdigest()[:32]


def dumps(records: Iterable[Record]) -> str:
    return json.dumps({"version": VERSION, "records": [asdict(record) for record in records]}, indent=2)


def loads(text: str) -> list[Record]:
    """Raises `ValueError` for anything that `dumps` did not write."""
    try:
        stored = json.loads(text)
        if stored["version"] != VERSION:
            raise ValueError(f"its version is {stored['version']}, and this release reads {VERSION}")
        records = [Record(**record) for record in stored["records"]]
        for record in records:
            " ".join([*record.key, record.describe(), *record.rejected])  # which needs each field's type
    except (KeyError, TypeError, AttributeError):
        raise ValueError("it holds no kernel choices") from None
    return records


def cache_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")) / "ssm_megatron" / "tuning"


def read_cached(key: Key) -> Record | None:
    path = cache_folder() / f"{name_of(key)}.json"
    try:
        return next((record for record in loads(path.read_text()) if record.key == key), None)
    except OSError:
        return None
    except ValueError as error:
        logger.warning("%s is damaged, and will be replaced: %s", path, error)
        return None


def every_cached() -> list[Record]:
    records = []
    for path in cache_folder().glob("*.json"):
        with contextlib.suppress(OSError, ValueError):
            records += loads(path.read_text())
    return sorted(records, key=lambda record: record.key)


def write_cached(record: Record) -> None:
    """A file to a record, renamed once it is whole, so writers need no lock."""
    path = cache_folder() / f"{record.name}.json"
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(dumps([record]))
        partial.replace(path)
    except OSError as error:
        logger.warning("The next process will tune again, since the cache (see XDG_CACHE_HOME) fails: %s", error)
        with contextlib.suppress(OSError):
            partial.unlink()
