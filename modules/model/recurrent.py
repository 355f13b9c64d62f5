"""The states of recurrent layers, as plain tensors whose first dimension is the batch."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig

_KINDS = ("conv_states", "recurrent_states")


class StateCache(DynamicCache):
    """transformers' cache for the recurrent layers alone. Keys and values pass through it, to the layout."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config=config)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def states(self) -> list[Tensor]:
        held = (getattr(layer, kind, None) for layer in self.layers for kind in _KINDS)
        each = (state for one in held for state in (one.values() if isinstance(one, dict) else [one]))
        return [state for state in each if state is not None]

    def over(self, states: Sequence[Tensor]) -> "StateCache":
        """A cache like this one that reads and updates `states` in place. Zeros stand for no tokens."""
        cache, given = copy.copy(self), iter(states)
        cache.layers = [copy.copy(layer) for layer in self.layers]

        def replaced(held: Any) -> Any:
            if isinstance(held, dict):
                return {index: replaced(state) for index, state in held.items()}
            return None if held is None else next(given)

        for layer in cache.layers:
            vars(layer).update(
                {kind: replaced(getattr(layer, kind)) for kind in _KINDS if hasattr(layer, kind)}
            )
        return cache


def cache_argument(decoder: nn.Module) -> str:
    """Its name differs between architectures, and between releases of transformers."""
    known = inspect.signature(decoder.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in known), "past_key_values")
