"""Keeps `modules.backbone` and its like importable from where release 0.1 had them."""

import sys
from importlib import import_module

MOVED = {
    "algorithm": "estimators objectives",
    "model": "architecture attention backbone critic loading projections random_model tiny_model",
    "training": "checkpoints learner metrics out_of_memory packing parallel scoring",
}


def keep_old_paths() -> None:
    for folder, names in MOVED.items():
        for name in names.split():
            module = sys.modules[f"modules.{name}"] = import_module(f"modules.{folder}.{name}")
            setattr(sys.modules["modules"], name, module)
