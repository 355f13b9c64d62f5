"""One frozen base, with the policy, the reference and the critic as adapters on it."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from peft import LoraConfig, PeftModel, get_peft_model, load_peft_weights
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from envs.errors import UserError
from modules.model.architecture import ModelPath, finish_logits, path_of
from modules.model.attention import accept_layouts
from modules.model.blocks import GatedMLP, make_lean
from modules.model.loading import remove_dropout
from modules.model.projections import Casts, Copies, Factors, Projection, linear, streamline
from modules.model.targets import for_text_layers, text_decoder

POLICY = "default"  # peft saves only an adapter of this name at the top of a folder
REFERENCE = "reference"
CRITIC = "critic"
TEACHER = "teacher"


def lora_parameters(model: PeftModel, adapter: str) -> dict[str, nn.Parameter]:
    """Keyed alike for every adapter. Chosen by name: `requires_grad` only says which one is active."""
    return {
        name.removeprefix("base_model.model.").replace(f".{adapter}", ""): parameter
        for name, parameter in model.named_parameters()
        if ".lora_" in name and adapter in name.split(".")
    }


class Backbone(nn.Module):
    """Runs the base under one adapter at a time.

    Args:
        base: The frozen model.
        lora: The shape of all three adapters.
        critic_layers: How many blocks the critic runs; 0 builds no critic.
        start_from: A saved adapter, of that shape, that the policy starts as.
        activation_checkpointing: Whether a pass recomputes every block, unless it names a number of its own.
        dequantized_bytes: Memory for copies of 4-bit weights, which then need no dequantising at each pass.
        teacher: A saved adapter of any shape, and that shape, which becomes a fourth one.
    """

    def __init__(
        self,
        base: PreTrainedModel,
        lora: LoraConfig,
        critic_layers: int,
        start_from: str | None = None,
        activation_checkpointing: bool = False,
        dequantized_bytes: int = 0,
        teacher: tuple[str, LoraConfig] | None = None,
    ) -> None:
        super().__init__()
        self.config = base.config.get_text_config()
        self.dtype = base.dtype
        self.path: ModelPath
        self.path, self.why_plain = path_of(base.config)
        if self.path == "trees" and not base.is_backend_compatible():
            self.path, self.why_plain = "plain", "its attention cannot be replaced"
        self.critic_layers = critic_layers
        self.policy_version = 0  # optimiser steps taken
        self.checkpointed_blocks = self.config.num_hidden_layers if activation_checkpointing else 0
        self.decoder_name, decoder = text_decoder(base)
        self._blocks_name = next(
            name
            for name, module in decoder.named_modules(prefix=self.decoder_name)
            if isinstance(module, nn.ModuleList) and len(module) == self.config.num_hidden_layers
        )
        lora = copy.deepcopy(lora) if start_from else for_text_layers(lora, base)
        try:
            self.model = cast(PeftModel, get_peft_model(base, lora))
        except ValueError as error:
            option = f"model.adapter={start_from}" if start_from else "model.lora_targets"
            reason = str(error).partition("\n")[0]
            raise UserError(f"{option} does not fit this base model: {reason}") from error
        if start_from:
            self._load(POLICY, "model.adapter", start_from)
        self._add_adapter(REFERENCE, self.config.num_hidden_layers)
        if critic_layers:
            self._add_adapter(CRITIC, critic_layers)
        if teacher:
            self._add_teacher(*teacher)
        self.snapshot_policy()
        remove_dropout(self.model)
        self._casts = Casts()
        streamline(self.model, self.dtype, dequantized_bytes, self._casts)
        if type(head := base.get_output_embeddings()) is nn.Linear:
            head.forward = partial(_apply_head, head)  # type: ignore[method-assign]
        self.usual_attention = self.config._attn_implementation
        if self.path != "plain":
            accept_layouts(self.config)
        self._active = ""
        self.train()
        self._check_logits()
        self._lean_parts = make_lean(decoder, self._casts)

    @property
    def serves_trees(self) -> bool:
        return self.path == "trees"

    @serves_trees.setter
    def serves_trees(self, serves: bool) -> None:
        self.path = "trees" if serves else "plain"

    @property
    def decoder(self) -> nn.Module:
        return self.causal_lm.get_submodule(self.decoder_name)

    @property
    def causal_lm(self) -> PreTrainedModel:
        return cast(PreTrainedModel, self.model.get_base_model())

    @property
    def device(self) -> torch.device:
        return self.causal_lm.device

    def adapter_parameters(self, adapter: str) -> dict[str, nn.Parameter]:
        return lora_parameters(self.model, adapter)

    @torch.no_grad()
    def snapshot_policy(self) -> None:
        """Copy the policy into the reference, and into the critic, which gains its features."""
        policy = self.adapter_parameters(POLICY)
        for adapter in (REFERENCE, CRITIC):
            for name, parameter in self.adapter_parameters(adapter).items():
                parameter.copy_(policy[name])

    def policy_is_reference(self) -> bool:
        reference = self.adapter_parameters(REFERENCE)
        return all(
            torch.equal(weight, reference[name]) for name, weight in self.adapter_parameters(POLICY).items()
        )

    def activate(self, adapter: str) -> None:
        """Switch adapters. This freezes the others, so run any pending backward pass first."""
        if adapter != self._active:
            self.model.set_adapter(adapter, inference_mode=adapter in (REFERENCE, TEACHER))
            self._active = adapter

    def take_plain_path(self, reason: str) -> None:
        """Go back to transformers' own blocks and attention."""
        self.path, self.why_plain = "plain", reason
        self.config._attn_implementation = self.usual_attention
        while self._lean_parts:
            del self._lean_parts.pop().forward

    def autocast(self) -> torch.autocast:
        """Adapters keep float32 weights, so that small updates survive, and multiply in the base's type."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    @contextmanager
    def sampling(self, casts: dict[Projection, Factors], copies: Copies) -> Iterator[None]:
        """The policy, without gradients. `casts` keeps its factors, and serves until the weights change."""
        self.activate(POLICY)
        self._casts.held, self._casts.copies = casts, copies
        try:
            with torch.inference_mode():
                yield
        finally:
            self._casts.held, self._casts.copies = None, {}

    def hidden_states(
        self,
        adapter: str,
        input_ids: Tensor,
        reads: Tensor | None = None,
        checkpointed_blocks: int | None = None,
        **inputs: Any,
    ) -> Tensor:
        """The last layer's states, (tokens, width), for rows of ids end to end. The LM head does not run.

        With `reads`, which are distinct, only those tokens' states are given. That spares most of the last
        block.
        """
        self.activate(adapter)
        depth = self.critic_layers if adapter == CRITIC else self.config.num_hidden_layers
        recomputed = self.checkpointed_blocks if checkpointed_blocks is None else checkpointed_blocks
        with self._blocks(depth, recomputed if torch.is_grad_enabled() else 0, reads):
            hidden = self.run(torch.atleast_2d(input_ids), **inputs)
        return hidden if reads is None else hidden.index_select(0, reads)

    def run(self, input_ids: Tensor, **inputs: Any) -> Tensor:
        """The decoder alone, under whichever adapter is active."""
        with self.autocast():
            return self.decoder(input_ids=input_ids, **{"use_cache": False, **inputs})[0].flatten(0, 1)

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 logits, (tokens, vocabulary)."""
        with self.autocast():
            logits = self.causal_lm.get_output_embeddings()(hidden.to(self.dtype))
        return finish_logits(logits.float(), self.config)

    def save_policy(self, folder: Path) -> None:
        self.model.save_pretrained(str(folder), selected_adapters=[POLICY], save_embedding_layers=False)

    def _load(self, adapter: str, option: str, source: str) -> None:
        try:
            self._refuse_other_base_weights(option, source)
            with warnings.catch_warnings(action="ignore"):  # peft's list of keys; one is named below
                loaded = self.model.load_adapter(source, adapter, is_trainable=True)
        except UserError:
            raise
        except (RuntimeError, OSError, ValueError) as error:
            reason = " ".join(str(error).split("\n")[:2])
            raise UserError(f"{option}={source} cannot be loaded onto this base model: {reason}") from error
        for fault, keys in (("it lacks", loaded.missing_keys), ("no layer takes", loaded.unexpected_keys)):
            if keys:
                raise UserError(f"{option}={source} does not fit this base model: {fault} {keys[0]}.")

    def _refuse_other_base_weights(self, option: str, source: str) -> None:
        own = self.model.state_dict()
        for name, weight in load_peft_weights(source, device="cpu").items():
            # peft saves an adapted or resized embedding whole, and would load it over the base's.
            if "lora_" in name or name not in own:
                continue
            base = own[name].cpu().float()
            if base.shape != weight.shape or not torch.allclose(weight.float(), base, rtol=2**-7, atol=1e-6):
                raise UserError(
                    f"{option}={source} brings its own {name}, which is not the base's. Merge it into "
                    "its base, and use that in its place."
                )

    def _add_teacher(self, source: str, lora: LoraConfig) -> None:
        try:
            with torch.random.fork_rng([]):
                self.model.add_adapter(TEACHER, lora)
        except ValueError as error:
            reason = str(error).partition("\n")[0]
            raise UserError(f"model.teacher={source} does not fit this base model: {reason}") from error
        for parameter in self.adapter_parameters(TEACHER).values():
            parameter.data = parameter.data.float()
        self._load(TEACHER, "model.teacher", source)

    def _add_adapter(self, adapter: str, blocks: int) -> None:
        skipped = tuple(f"{self._blocks_name}.{i}." for i in range(blocks, self.config.num_hidden_layers))
        config = cast(LoraConfig, copy.deepcopy(self.model.peft_config[POLICY]))
        config.layers_to_transform = config.layers_pattern = None
        config.target_modules = [
            name
            for name, layer in self.causal_lm.named_modules()
            if isinstance(layer, LoraLayer) and not name.startswith(skipped)
        ]
        if not config.target_modules:
            raise UserError(f"model.lora_targets names no layer in the first model.critic_layers={blocks}.")
        self.model.add_adapter(adapter, config)
        for parameter in self.adapter_parameters(adapter).values():
            parameter.data = parameter.data.float()

    @contextmanager
    def _blocks(self, depth: int, recomputed: int, reads: Tensor | None) -> Iterator[None]:
        """Runs `depth` blocks. The first ones are recomputed, by when the last have freed their memory."""
        blocks = cast(nn.ModuleList, self.causal_lm.get_submodule(self._blocks_name))
        running, forwards = list(blocks)[:depth], {}
        mlp = getattr(getattr(running[-1], "mlp", None), "forward", None)
        if reads is not None and isinstance(mlp, GatedMLP):
            forwards[running[-1]] = partial(_reading, mlp, reads, running[-1].forward)
        for block in running[:recomputed]:
            forward = forwards.get(block, block.forward)
            forwards[block] = partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=False)
        own_forwards = {block: vars(block)["forward"] for block in forwards if "forward" in vars(block)}
        try:
            self.causal_lm.set_submodule(self._blocks_name, nn.ModuleList(running))
            for block, forward in forwards.items():
                block.forward = forward
            yield
        finally:
            self.causal_lm.set_submodule(self._blocks_name, blocks)
            for block in forwards:
                vars(block).pop("forward", None)
            for block, forward in own_forwards.items():
                block.forward = forward

    @torch.no_grad()
    def _check_logits(self) -> None:
        """Running the head apart from the body must give the model's own logits."""
        ids = torch.arange(4, device=self.device)
        ours = self.logits(self.hidden_states(POLICY, ids))
        with self.autocast():
            own = self.causal_lm(input_ids=ids[None], use_cache=False).logits[0].float()
        if (ours - own).abs().max() > 0.02 * own.abs().max():
            raise UserError(
                f"Models of type {self.config.model_type!r} are not supported: they transform their "
                "logits in a way that this trainer does not reproduce."
            )


def _reading(mlp: GatedMLP, reads: Tensor, forward: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
    mlp.reads = reads
    try:
        return forward(*args, **inputs)
    finally:
        mlp.reads = None


def _apply_head(head: nn.Linear, hidden: Tensor) -> Tensor:
    return linear(hidden.flatten(0, -2), head.weight, head.bias).unflatten(0, hidden.shape[:-1])
