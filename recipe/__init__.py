"""What runs when: the command line, the callbacks, and the commands as Python calls."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recipe.api import Run, export, fit, test, validate

__all__ = ["Run", "export", "fit", "test", "validate"]


def __getattr__(name: str) -> Any:
    """Late, so that the commands which need no torch do not import it."""
    if name not in __all__:
        raise AttributeError(f"module 'recipe' has no attribute {name!r}")
    from recipe import api

    return getattr(api, name)
