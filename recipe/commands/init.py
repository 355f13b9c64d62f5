"""`init`: the shipped configs, for a package that was installed without its checkout."""

from pathlib import Path

from jsonargparse import ArgumentParser

from recipe.files import copy_file


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default=".", help="Gets a configs/ folder.")


def shipped_configs() -> Path:
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def init(folder: str) -> None:
    shipped, target = shipped_configs(), Path(folder).expanduser() / "configs"
    for source in sorted(shipped.rglob("*.yaml")):
        copy = target / source.relative_to(shipped)
        if not copy.exists():
            copy_file(source, copy)
        elif copy.read_bytes() != source.read_bytes():
            print(f"Kept your own {copy}")
    print(f"The configs are in {target}. From {target.parent.resolve()}, run:")
    print("  python -m recipe fit --config configs/webshop.yaml")
