"""Files that are hashed as they are written, and checked as they are read, so that no byte is read for that alone.

Such a file ends with the SHA-256 of each block of its content. Its `Entry` has the SHA-256 of that list.
"""

import contextlib
import hashlib
import io
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ssm_megatron.errors import UserError
from ssm_megatron.storage.files import ChangedError, reading, writing

BLOCK = 2**16
_DIGEST = 32
_KEPT_BLOCKS = 4  # an archive's two ends are read before its middle, and its neighbours share them


class Entry(NamedTuple):
    size: int
    sha256: str
    block: int = 0  # with none, `sha256` is of the whole file


def check_size(folder: Path, name: str, entry: Entry) -> None:
    with reading(folder, name):
        if (size := (folder / name).stat().st_size) != entry.size:
            raise ChangedError(f"{folder} is damaged at {name}: it has {size:,} bytes, and had {entry.size:,}")


class HashingWriter(io.RawIOBase):
    """A new file. `finish` seals it."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("wb")
        self._digests, self._hash, self._size = bytearray(), hashlib.sha256(), 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, content: Any) -> int:
        count = self._file.write(content)
        rest = memoryview(content).cast("B")
        while part := rest[: BLOCK - self._size % BLOCK]:
            self._hash.update(part)
            self._size, rest = self._size + len(part), rest[len(part) :]
            if self._size % BLOCK == 0:
                self._digests += self._hash.digest()
                self._hash = hashlib.sha256()
        return count

    def finish(self) -> Entry:
        """Returns once the file is on the disk."""
        digests = self._digests + (self._hash.digest() if self._size % BLOCK else b"")
        with writing(self._path):
            self._file.write(digests)
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()
        return Entry(self._size + len(digests), hashlib.sha256(digests).hexdigest(), BLOCK)

    def close(self) -> None:
        with contextlib.suppress(AttributeError, OSError):  # it was never opened, or has already failed
            self._file.close()


class CheckedFile:
    """Reads any part of a file. If `entry` has blocks, it gives no byte whose block it has not checked."""

    def __init__(self, folder: Path, name: str, entry: Entry | None) -> None:
        self.folder, self.name, self._block = folder, name, entry.block if entry else 0
        self._kept: dict[int, bytearray] = {}
        with reading(folder, name):
            self._descriptor = os.open(folder / name, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self.size = os.fstat(self._descriptor).st_size
            if entry is None:
                return
            check_size(folder, name, entry)
            self._sha256, self._digests = entry.sha256, bytearray()
            if self._block:
                self.size -= -(-self.size // (self._block + _DIGEST)) * _DIGEST
                self._digests = bytearray(entry.size - self.size)
                self._read_unchecked(memoryview(self._digests), self.size)
                self._expect(hashlib.sha256(self._digests).hexdigest() == entry.sha256)

    def check(self) -> None:
        """All of it. It must have an entry."""
        with reading(self.folder, self.name):
            if not self._block:
                with (self.folder / self.name).open("rb") as file:
                    self._expect(hashlib.file_digest(file, "sha256").hexdigest() == self._sha256)
                return
            buffer = memoryview(bytearray(min(16 * self._block, self.size)))
            for start in range(0, self.size, 16 * self._block):
                self._read_blocks(buffer[: self.size - start], start)

    def read_into(self, buffer: memoryview, start: int) -> None:
        with reading(self.folder, self.name):
            if not self._block:
                self._read_unchecked(buffer, start)
                return
            if start + len(buffer) > self.size:
                raise ValueError("it is cut short")
            while buffer:
                number, within = divmod(start, self._block)
                if within == 0 and (count := len(buffer) // self._block * self._block):
                    self._read_blocks(buffer[:count], start)
                else:
                    part = memoryview(self._kept_block(number))[within : within + len(buffer)]
                    buffer[: (count := len(part))] = part
                buffer, start = buffer[count:], start + count

    def _kept_block(self, number: int) -> bytearray:
        if (block := self._kept.pop(number, None)) is None:
            block = bytearray(min(self._block, self.size - number * self._block))
            self._read_blocks(memoryview(block), number * self._block)
        self._kept = dict([*self._kept.items(), (number, block)][-_KEPT_BLOCKS:])
        return block

    def _read_blocks(self, buffer: memoryview, start: int) -> None:
        self._read_unchecked(buffer, start)
        blocks = (buffer[offset : offset + self._block] for offset in range(0, len(buffer), self._block))
        digests = b"".join(hashlib.sha256(block).digest() for block in blocks)
        self._expect(self._digests.startswith(digests, start // self._block * _DIGEST))

    def _read_unchecked(self, buffer: memoryview, start: int) -> None:
        while buffer:
            if not (count := os.preadv(self._descriptor, [buffer], start)):
                raise ValueError("it is cut short")
            buffer, start = buffer[count:], start + count

    def _expect(self, is_as_written: bool) -> None:
        if not is_as_written:
            raise ChangedError(f"{self.folder} is damaged at {self.name}: its checksum has changed")


class Window(io.RawIOBase):
    """A range of a `CheckedFile`, for a library that wants a file. Such a library may lose or reword an exception."""

    def __init__(self, file: CheckedFile, start: int, length: int) -> None:
        self._file, self._start, self._length, self._position = file, start, length, 0
        self._failure: Exception | None = None

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        """Raises the reason why a read within it came short, and not what the library made of that."""
        try:
            yield
        finally:
            if self._failure is not None:
                raise self._failure from None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._length)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = memoryview(buffer).cast("B")[: max(0, self._length - self._position)]
        try:
            self._file.read_into(part, self._start + self._position)
        except UserError as error:
            self._failure = error
            return 0
        self._position += len(part)
        return len(part)
