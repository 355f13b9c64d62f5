"""The least work that an iteration could take, and the fastest that the machine could do it."""

import time
from collections.abc import Iterable

import torch
from transformers import PreTrainedConfig

from benchmarks.speed.meter import Cost
from benchmarks.training import DEVICE
from datamodules import Episode
from datamodules.episode import turns_of
from modules.memory.estimate import block_layers
from modules.model.backbone import CRITIC


def distinct_tokens(episodes: Iterable[Episode], adapter: str) -> int:
    """Nodes in a trie of all that a pass must see. The critic needs no last reply, and none a last token."""
    nodes: dict[tuple[int, int], int] = {}
    for turn in turns_of(list(episodes)):
        node = -1
        for token in turn.context_ids + ([] if adapter == CRITIC else turn.reply_ids[:-1]):
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def base_flop(cost: Cost, config: PreTrainedConfig, critic_layers: int) -> float:
    """The blocks' frozen weights times the tokens that passed. Attention, adapters and head come on top."""
    per_block = 2 * sum(rows * columns for rows, columns in block_layers(config)) / config.num_hidden_layers
    return per_block * sum(
        # With frozen weights, a backward pass costs as much as a forward one.
        tokens
        * (critic_layers if adapter == CRITIC else config.num_hidden_layers)
        * (1 + (phase == "update"))
        for (phase, adapter), tokens in cost.tokens.items()
    )


def matmul_flop_rate(dtype: torch.dtype) -> float:
    """The best of ten large products, in the trainers' arithmetic."""
    side = 8192 if DEVICE.type == "cuda" else 2048
    matrix = torch.randn(side, side, dtype=dtype, device=DEVICE)
    seconds = []
    for _ in range(10):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds)
