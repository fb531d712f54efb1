"""Says so when megatron-core and Transformer Engine do not fit. The first imports the inner modules of the second."""

import contextlib
import importlib.metadata
import sys
import traceback
from collections.abc import Iterator

from ssm_megatron.errors import UserError

# The tested versions of megatron-core, and those of Transformer Engine that each takes.
FITTING = {"0.16": "2.9 to 2.11", "0.21": "2.10 to 2.21"}


class VersionError(UserError, ImportError):
    """Two installed packages cannot work together."""


@contextlib.contextmanager
def importing_megatron() -> Iterator[None]:
    """An error inside that comes from Transformer Engine becomes a `VersionError`."""
    try:
        yield
    except VersionError:
        raise
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        if sys.modules.get("transformer_engine") is None or "transformer_engine" not in f"{error} {last.filename}":
            raise
        fitting = ", and ".join(f"{ours} with {theirs}" for ours, theirs in FITTING.items())
        raise VersionError(
            f"megatron-core {_version('megatron.core.package_info', 'megatron-core')} does not work with "
            f"Transformer Engine {_version('transformer_engine', 'transformer-engine')} "
            f"({type(error).__name__}: {error}). These fit: megatron-core {fitting}. "
            "Install such a pair, or uninstall Transformer Engine to run without it"
        ) from None


def _version(module: str, package: str) -> str:
    """That of the imported code, which may be a checkout's, if the import came that far."""
    try:
        version = getattr(sys.modules.get(module), "__version__", None) or importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "of an unknown version"
    return version.partition("+")[0]  # Megatron appends the commit of whichever repository it lies in
