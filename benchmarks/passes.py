"""Counts the work that `configs/webshop.yaml` does for each token, in forward passes of the model's blocks.

The model is Qwen3-1.7B's 28 blocks at a small fraction of their width, with its chat template as TRL ships
it. Memory is scaled to match, so that the run makes the choices that it would on a card. Nothing is timed.
"""

import tempfile
from collections import Counter
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import torch
from jsonargparse import auto_cli
from lightning.pytorch import Trainer

from benchmarks.card_hours import RECIPE, SHAPE, duration
from benchmarks.shapes import config_of, tokenizer_for_workloads
from benchmarks.speed.limits import distinct_tokens
from benchmarks.workloads import FixedLengthSampler
from datamodules.episode import Rollout
from datamodules.hooks import RolloutCallback
from modules.model.backbone import POLICY
from modules.model.free_memory import GIB
from modules.model.projections import Projection
from modules.model.random_model import save_random_model
from modules.samplers.local.sampler import LocalSampler, default_cache_tokens, rollout_workspace
from modules.scoring.activations import LOGITS_BYTES
from recipe import api
from recipe.analysis.results import text_table
from recipe.api import quieten_libraries
from recipe.config.arguments import read_config
from recipe.config.given import Given

NARROWING = 64
EPISODES = 16  # a quarter of the config's, in as many minibatches
FREE_GIB = 8.0  # what a 12 GB card has beside the weights


class Count(RolloutCallback):
    """Every product with a frozen weight. A backward pass makes one too, where its input needs a gradient."""

    def on_train_start(self, trainer: Trainer, agent: Any) -> None:
        self.work: Counter[str] = Counter()
        self.stage, self.pass_work, self._agent = "", 0, agent
        for layer in agent.backbone.decoder.modules():
            if isinstance(getattr(layer, "forward", None), Projection):
                self.pass_work += layer.base_layer.weight.numel()
                layer.base_layer.register_forward_hook(self._count)
        for weight in agent.backbone.adapter_parameters(POLICY).values():
            weight.data += 1e-3 * torch.randn_like(weight)  # as after RL's first epoch

    def on_train_epoch_start(self, trainer: Trainer, agent: Any) -> None:
        self.stage = "rollout"

    def on_progress(self, trainer: Trainer, activity: str, done: float, total: int) -> None:
        if activity == "scoring":
            self.stage = "score"

    def on_rollout_ready(self, trainer: Trainer, rollout: Rollout) -> None:
        self.stage, self.episodes = "update", rollout.episodes

    def _count(self, layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        recomputing = torch._C._current_graph_task_id() != -1
        passes = 1 + (output.requires_grad and not recomputing)
        role = self._agent.backbone.model.active_adapter.replace(POLICY, "policy")
        if self.stage:
            self.work[f"{self.stage}, {role}"] += passes * len(inputs[0]) * layer.weight.numel()


def save_narrow_model(folder: Path) -> None:
    full, tokenizer = config_of(SHAPE), tokenizer_for_workloads()
    widths = {name: getattr(full, name) // NARROWING for name in ("hidden_size", "intermediate_size")}
    # Queries and keys narrow alike. Few heads are far quicker than many thin ones.
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    tokenizer.chat_template = distribution("trl").locate_file("trl/chat_templates/qwen3.jinja").read_text()
    # As in Qwen3's vocabulary, each is one token and no reply's id is higher. Packs follow the order of ids.
    tokenizer.add_tokens(["\n\n", "<think>", "</think>"])
    save_random_model(folder, config_of(SHAPE, **widths, **heads, vocab_size=len(tokenizer)), tokenizer)


def cache_tokens(free_gib: float) -> int:
    """What the sampler would keep for the full model, in proportion to the episodes in play."""
    full, recipe = config_of(SHAPE), read_config(RECIPE)
    rows, context = recipe["data.parallel_episodes"], recipe["data.max_context_tokens"]
    workspace = rollout_workspace(full, torch.bfloat16, LocalSampler().prefill_tokens, rows, context)
    tokens = default_cache_tokens(full, torch.bfloat16, int(free_gib * GIB) - workspace, rows * context)
    return tokens * min(EPISODES, rows) // rows


def count(options: list[str], free_gib: float = FREE_GIB) -> Count:
    """One RL epoch. `free_gib` is what a card would have beside the weights."""
    quieten_libraries()
    # In float32 a token takes twice the bytes that it does in a card's 16 bits.
    scaled = (LOGITS_BYTES + (free_gib * GIB - LOGITS_BYTES) * 2 / NARROWING) / GIB
    with tempfile.TemporaryDirectory() as folder:
        save_narrow_model(Path(folder) / "model")
        own = {
            "model.base_model": f"{folder}/model",
            "model.quantization": "none",
            "model.lora_rank": 1,
            "model.free_gib": scaled,
            "model.check_gradient": "false",
            "model.sampler": "benchmarks.passes.CardLikeSampler",
            "model.sampler.cache_tokens": cache_tokens(free_gib),
            "data.env": "benchmarks.workloads.GuidedShop",
            "data.env.layout": "official",
            "data.max_reply_tokens": 16,
            "data.episodes_per_epoch": EPISODES,
            "data.group_size": 1,  # the expert would play a group alike, and flatter the count
            "data.minibatch_size": 4,
            "data.val_episodes": 0,
            "phases.sft_epochs": 0,
            "phases.critic_warmup_epochs": 0,
            "trainer.max_epochs": 1,
            "trainer.accelerator": "cpu",
            "trainer.default_root_dir": folder,
            "trainer.enable_progress_bar": "false",
            "trainer.callbacks+": "benchmarks.passes.Count",
        }
        config = api.configure("fit", Given.of(own, RECIPE) | Given(tuple(options)))
        callbacks = api.run(config).trainer.callbacks
    return next(callback for callback in callbacks if type(callback).__name__ == "Count")


class CardLikeSampler(FixedLengthSampler):
    @property
    def matches_trainer(self) -> bool:
        return False  # as in 16 bits, where the trainer takes the old log-probs itself


def main(catalogue: str = "small", free_gib: float = FREE_GIB, options: tuple[str, ...] = ()) -> None:
    """Print the passes for each token of an episode, and for each distinct token of the epoch.

    Args:
        catalogue: WebShop's catalogue.
        free_gib: The card's memory beside the weights.
        options: More options of `fit`.
    """
    counted = count([f"--data.env.catalogue={catalogue}", *options], free_gib)
    last_turns = [episode.turns[-1] for episode in counted.episodes]
    tokens = sum(len(turn.context_ids) + len(turn.reply_ids) - 1 for turn in last_turns)
    in_trees = sum(distinct_tokens([episode], POLICY) for episode in counted.episodes)
    passes = {name: work / counted.pass_work / tokens for name, work in counted.work.items()}
    print(f"{len(counted.episodes)} episodes of {tokens / len(counted.episodes):.0f} tokens on average")
    print(f"{in_trees / tokens - 1:.1%} more tokens are in turns that the next prompt does not extend")
    print(text_table([[name, f"{share:.2f}"] for name, share in passes.items()]))
    total, distinct = sum(passes.values()), distinct_tokens(counted.episodes, POLICY)
    print(f"{total:.2f} forward passes a token, and {total * tokens / distinct:.2f} a distinct token")
    print("On an RTX 3060:", duration(passes["rollout, policy"], passes["update, policy"], total))


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
