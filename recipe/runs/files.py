"""Writing files so that a crash or a power cut leaves the old one or the new one, never a part."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from safetensors import SafetensorError

from envs.errors import UserError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a name for a file or a folder, which then replaces `path`."""
    partial, old = (path.with_name(f".{path.name}.{state}") for state in ("partial", "old"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(partial, ignore_errors=True)
        yield partial
        for weights in partial.glob(
            "**/*.safetensors"
        ):  # their library makes them private, whatever the umask
            weights.chmod(partial.stat().st_mode & 0o666)
        for file in filter(Path.is_file, [partial, *partial.glob("**/*")]):
            with file.open("r+b") as written:
                os.fsync(written.fileno())
        if path.is_dir() and partial.is_dir():  # no rename replaces a folder that holds something
            shutil.rmtree(old, ignore_errors=True)
            path.rename(old)
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from error
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        for leftover in (partial, old):
            shutil.rmtree(leftover, ignore_errors=True)
            if leftover.exists():
                leftover.unlink()


def require_writable(path: Path) -> None:
    """For an `--out`, before the work whose result it is to hold."""
    try:
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise UserError(f"--out={path} is {'a folder' if path.is_dir() else 'no writable file'}.")
        TemporaryFile(dir=next(folder for folder in path.absolute().parents if folder.exists())).close()
    except OSError as error:
        raise UserError(f"Cannot write --out={path}: {error.strerror}.") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def keep_as(source: Path, path: Path) -> None:
    """A second name for a file that is about to be replaced."""
    with replacing(path) as partial:
        partial.unlink(missing_ok=True)
        try:
            partial.hardlink_to(source)
        except OSError:  # not every file system has links
            shutil.copyfile(source, partial)


def copy_file(source: Path, path: Path) -> None:
    with replacing(path) as partial:
        shutil.copyfile(source, partial)
