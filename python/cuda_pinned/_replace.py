"""Writing a file so that it takes another's place whole, or not at all."""

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Iterator


@contextlib.contextmanager
def replacing(path: str, header: bytes, durable: bool | None) -> Iterator[str]:
    """A new file that starts with `header`, and takes the place of `path` if all goes well.

    `durable` says whether to wait for the disk. `None` waits if there is a file to replace.
    """
    folder = os.path.dirname(os.path.abspath(path))
    temporary = os.path.join(folder, f".cuda-pinned-{os.urandom(8).hex()}.tmp")
    create = functools.partial(os.open, mode=0o600 if _status(path) else 0o666)
    try:
        with open(temporary, "xb", opener=create) as file:
            file.write(header)
            file.flush()
            yield temporary
            if old := _status(path):
                _copy_access(old, temporary)
            if durable := old is not None if durable is None else durable:
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
    if durable and os.name == "posix":
        _sync_folder(folder)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


def _copy_access(old: os.stat_result, path: str) -> None:
    """As far as the file system allows. Where it refuses, the file stays its owner's alone."""
    mode = stat.S_IMODE(old.st_mode)
    if os.stat(path).st_gid != old.st_gid:
        try:
            os.chown(path, -1, old.st_gid)
        except OSError:
            # The file's own group counted among the others before.
            mode = mode & ~0o070 | mode & (mode << 3) & 0o070
    with contextlib.suppress(OSError):
        os.chmod(path, mode)


def _sync_folder(folder: str) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some folders cannot be read or synced. A crash then leaves the old file or the new.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise
