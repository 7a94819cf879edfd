"""Reading compressed files in memory, without letting a small one grow past all bounds."""

import gzip
import io
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from fedsilo_core.errors import UserError
from fedsilo_core.files import MAX_DOCUMENT_BYTES, MIB, require_size

MAX_UNPACKED_BYTES = 1024 * MIB
MAX_EXPANSION = 200
"""Real tables and reports shrink far less, and a run of one letter about 1,000 times."""
_DAMAGE = (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile, tarfile.TarError)


@contextmanager
def _unpacking(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', '') or error}") from None


def _room(path: Path) -> int:
    return min(max(MAX_EXPANSION * path.stat().st_size, MAX_DOCUMENT_BYTES), MAX_UNPACKED_BYTES)


def _too_large(path: Path) -> UserError:
    return UserError(
        f"{path} unpacks to more than {MAX_EXPANSION} times its size or more than "
        f"{MAX_UNPACKED_BYTES // MIB:,} MiB, the limits for a compressed file"
    )


def gunzip(path: Path) -> bytes:
    with _unpacking(path), gzip.open(path) as file:
        content = file.read(_room(path))
        if file.read(1):
            raise _too_large(path)
    return content


def tar_members(path: Path, suffix: str) -> Iterator[tuple[str, bytes]]:
    """The name and content of each such file in a `.tgz`."""
    with _unpacking(path), tarfile.open(fileobj=io.BytesIO(gunzip(path)), mode="r:") as archive:
        for member in archive:
            name = member.name
            wanted = member.isfile() and not member.issparse() and name.lower().endswith(suffix)
            hidden = PurePosixPath(name).name.startswith(".")  # macOS packs `._1.xml` too
            if wanted and not hidden and (file := archive.extractfile(member)):
                require_size(f"{path}/{name}", member.size, MAX_DOCUMENT_BYTES)
                yield name, file.read()


def open_zip(path: Path) -> zipfile.ZipFile:
    """The declared sizes can be trusted, since `zipfile` reads no further than them."""
    with _unpacking(path):
        archive = zipfile.ZipFile(path)
        if sum(member.file_size for member in archive.infolist()) > _room(path):
            archive.close()
            raise _too_large(path)
    return archive


def zip_member(archive: zipfile.ZipFile, name: str) -> bytes:
    path = Path(str(archive.filename), name)
    require_size(path, archive.getinfo(name).file_size, MAX_DOCUMENT_BYTES)
    with _unpacking(path), archive.open(name) as file:
        return file.read(MAX_DOCUMENT_BYTES)
