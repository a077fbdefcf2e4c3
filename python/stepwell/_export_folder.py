"""Puts an export's files in place, so that it is whole or absent."""

import contextlib
import errno
import fcntl
import fnmatch
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from ._errors import DeniedError, Error, InvalidError, NoSpaceError, StorageError

_STAGED = ".stepwell-export"


@contextlib.contextmanager
def staged(folder: str, overwrite: bool, own: Sequence[str]) -> Iterator[Path]:
    """A folder to write into. `own` has patterns for the files of an earlier export, of which the
    first is the one that loaders start from."""
    if "://" in folder or not folder:
        raise InvalidError(f"this format is exported to a local folder, not to {folder!r}")
    target = Path(folder).resolve()
    if any(
        one.parent.name == "steps" and re.fullmatch(r"\d{9,}-\w+(-\w+)*", one.name)
        for one in [target, *target.parents]
    ):
        raise InvalidError(f"{target} is a checkpoint's own folder; export elsewhere")
    if target.exists() and not target.is_dir():
        raise InvalidError(f"{target} is a file; export to a folder")
    try:
        _check_free(_matching(target, own), overwrite)
        with _scratch(target) as scratch:
            yield scratch
            for path in [*scratch.rglob("*"), scratch]:
                _sync(path)
            _put_in_place(scratch, target, overwrite, own)
    except OSError as error:
        if isinstance(error, Error):
            raise
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        denied = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
        kind = NoSpaceError if full else DeniedError if denied else StorageError
        raise kind(f"cannot export to {target}: {error}") from error


@contextlib.contextmanager
def _scratch(target: Path) -> Iterator[Path]:
    """Beside a new folder, which then appears at once. Its lock tells it from a killed export's."""
    home, begin = target if target.is_dir() else target.parent, f".{target.name:.100}."
    home.mkdir(parents=True, exist_ok=True)
    for path in _matching(home, [f"*{_STAGED}"]):
        with contextlib.suppress(OSError), _opened(path) as descriptor:
            if path.name.startswith(begin):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
    path = home / f"{begin}{secrets.token_hex(8)}{_STAGED}"
    path.mkdir()
    try:
        with _opened(path) as descriptor:
            with contextlib.suppress(OSError):  # where there are no locks, none is removed either
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def _put_in_place(scratch: Path, target: Path, overwrite: bool, own: Sequence[str]) -> None:
    if not target.exists():
        scratch.rename(target)
        _sync(target.parent)
        return
    first = _matching(scratch, own[:1])
    new = [path for path in sorted(scratch.iterdir()) if path not in first] + first
    replaced = [target / path.name for path in new if os.path.lexists(target / path.name)]
    old = list(dict.fromkeys(_matching(target, own) + replaced))
    _check_free(old, overwrite)
    for path in old:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
        _sync(target)
    for path in new:
        path.rename(target / path.name)
        _sync(target)


def _matching(folder: Path, patterns: Sequence[str]) -> list[Path]:
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    return [folder / name for pattern in patterns for name in fnmatch.filter(names, pattern)]


def _check_free(taken: list[Path], overwrite: bool) -> None:
    if taken and not overwrite:
        raise InvalidError(
            f"{taken[0]} exists already; export to another folder, or ask to overwrite it"
        )


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some file systems cannot sync a folder
                raise
