"""The rows of a dataset: a hub id, a folder of files, or one from `save_to_disk`."""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from envs.errors import UserError
from envs.extras import import_extra
from envs.tables import SUFFIXES, Place, Placed, file_rows

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_OTHER_NAMES = {"validation": ("val", "valid", "dev", "eval")}

Splits = Mapping[str, Callable[[], Iterable[Any]]]


def dataset_rows(name: str, config: str | None, split: str, what: str) -> Placed:
    """`split` may be sliced, as in `train[:100]`."""
    rows = _rows(name, config, split, what)
    return ((Place(0, number), row) for number, row in enumerate(rows, start=1))


def is_one_saved_split(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _rows(name: str, config: str | None, split: str, what: str) -> Iterator[Any]:
    datasets, folder = import_extra("datasets", "datasets"), Path(name)
    with _loading(name, split):
        if not folder.is_dir():
            yield from datasets.load_dataset(name, config, split=split)
        elif is_one_saved_split(folder) or (folder / "dataset_dict.json").is_file():
            if config:
                raise ValueError(f"it comes from save_to_disk, and has no config {config!r}")
            saved = datasets.load_from_disk(str(folder.absolute()))
            tables = saved if isinstance(saved, dict) else {"train": saved}
            yield from _chosen({one: partial(_plain, table) for one, table in tables.items()}, split)
        else:
            yield from _folder_rows(name, config, split, what)


def _plain(table: Any) -> Iterable[Any]:
    """It may have been saved while it gave tensors, or only some columns."""
    return table.with_format(None)


def _folder_rows(name: str, config: str | None, split: str, what: str) -> Iterator[Any]:
    """The library only finds each split's files. It would guess at their types, and pad their rows."""
    datasets = import_extra("datasets", "datasets")
    # Its own cache knows a file by its time, and keeps a copy of each edit for all to read.
    with TemporaryDirectory() as cache:
        name, originals = _in_lower_case(name, Path(cache).resolve() / "links" / "folder")
        options = datasets.load_dataset_builder(name, config, cache_dir=cache).config
        found = {
            str(one): [originals.get(file, file) for file in map(Path, files)]
            for one, files in (options.data_files or {}).items()
        }
        kinds = {Path(_unpacked_name(file)).suffix.lower() for files in found.values() for file in files}
        _refuse_a_mix(name, kinds)
        needs_card = any(getattr(options, one, None) for one in ("field", "column_names", "skiprows"))
        if not kinds or needs_card or not kinds <= set(SUFFIXES):
            yield from datasets.load_dataset(name, config, split=split, cache_dir=cache)
            return

        def read(files: list[Path]) -> Iterator[Any]:
            return (row for file in files for _, row in file_rows(_unpacked(file, Path(cache)), what))

        yield from _chosen({one: partial(read, files) for one, files in found.items()}, split)


def _refuse_a_mix(folder: str, kinds: set[str]) -> None:
    """Unless a card names the files, the library keeps only the commonest format: `kinds`."""
    load, data_files = (import_extra(f"datasets.{one}", "datasets") for one in ("load", "data_files"))
    if load.LocalDatasetModuleFactory(folder).get_module().builder_configs_parameters.metadata_configs:
        return
    base = Path(folder).resolve().as_posix()
    found = data_files.DataFilesDict.from_patterns(data_files.get_data_patterns(base), base_path=base)
    for file in (Path(file) for files in found.values() for file in files):
        if Path(_unpacked_name(file)).suffix.lower() in set(SUFFIXES) - kinds:
            raise ValueError(
                f"it mixes formats, so {file.name} would be left out beside its {', '.join(sorted(kinds))} "
                "files. Convert that file, or move it away"
            )


def _in_lower_case(folder: str, view: Path) -> tuple[str, dict[Path, Path]]:
    """The library passes over `a.CSV`, so it is shown links. Gives their folder, and each one's file."""

    def lowered(file: Path) -> Path:
        plain = Path(_unpacked_name(file))
        is_data = plain.suffix.lower() in SUFFIXES
        return file.with_name(plain.stem + file.name.removeprefix(plain.stem).lower()) if is_data else file

    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    if all(lowered(file) == file for file in files):
        return folder, {}
    links = [(view / lowered(file).relative_to(folder), file) for file in files]
    for link, file in links:
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file.absolute())
    return str(view), dict(links)


def _chosen(splits: Splits, choice: str) -> Iterator[Any]:
    choice = next((one for one in (choice, *_OTHER_NAMES.get(choice, ())) if one in splits), choice)
    if choice in splits or choice == "all":
        yield from (row for one in ([choice] if choice in splits else splits) for row in splits[one]())
        return
    names = set(re.findall(r"(?:^|\+)\s*(\w+)", choice))
    if not names <= set(splits):
        raise ValueError(
            f"it has only {', '.join(splits)}. A task file's option can name one, as FOLDER@SPLIT"
        )
    rows = {one: list(splits[one]()) for one in names}
    instruction = import_extra("datasets", "datasets").ReadInstruction.from_spec(choice)
    for part in instruction.to_absolute({one: len(listed) for one, listed in rows.items()}):
        yield from rows[part.splitname][part.from_ : part.to]


def _unpacked_name(file: Path) -> str:
    return file.stem if file.suffix.lower() in _COMPRESSED else file.name


def _unpacked(file: Path, scratch: Path) -> Path:
    if _unpacked_name(file) == file.name:
        return file
    copy = scratch / _unpacked_name(file)
    with import_extra("fsspec", "datasets").open(file, compression="infer") as packed, copy.open("wb") as out:
        shutil.copyfileobj(packed, out)
    return copy


@contextmanager
def _loading(name: str, split: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # it raises many kinds, for the network, the name and the files
        raise UserError(f"Cannot load the {split} split of the dataset {name}: {error}") from error
