"""Proves on the real device that the backward pass belongs to the forward pass.

A library may swap in a kernel with no backward pass, or a wrong one, and training then goes on with no error.
So the policy is moved a little in a direction, and a loss's change is set beside what its gradient predicts.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedTokenizerBase

from datamodules.episode import Turn
from envs.errors import UserError
from modules.model.backbone import POLICY
from modules.training.scoring import ScoredReplies, Scorer

_TEXT = (
    "The ferry leaves the north pier at seven, and the crossing takes two hours when the sea is calm. Most "
    "passengers sit on the upper deck, where tea is sold, and watch for the lighthouse. A bus meets every "
    "boat and drives along the coast to the market town, which has a hotel, a bank and three shops."
)
TOKENS = 64
# Of the predicted change. Right gradients miss by less than half of this; docs/performance.md has figures.
TOLERANCES = {torch.float32: 0.02, torch.float16: 0.05, torch.bfloat16: 0.1}
# The root mean square change of a log-prob: enough to drown rounding, yet nearly linear.
EFFECTS = {torch.float32: 0.02, torch.float16: 0.15, torch.bfloat16: 0.4}
FURTHER_TRIES = (0.4, 2.0)  # other sizes of step, since any one may meet rounding or curvature


def check_gradient(scorer: Scorer, tokenizer: PreTrainedTokenizerBase) -> float:
    """Returns how far the change was from the prediction, as a share of it. It leaves no trace."""
    dtype, misses = scorer.backbone.dtype, []
    for factor in (1.0, *FURTHER_TRIES):
        with _Probe(scorer, tokenizer).restoring() as probe:
            misses.append(probe.miss(factor * EFFECTS[dtype]))
        if misses[-1] <= TOLERANCES[dtype]:
            return misses[-1]
    raise UserError(
        f"The gradient is wrong on {scorer.backbone.device} in {str(dtype).removeprefix('torch.')}: when the "
        f"adapter was moved, the loss's change and the gradient's prediction differed by {min(misses):.0%}. "
        "Some layer's backward pass does not match its forward pass. Remove any package or patch that "
        "replaces the model's kernels, or try another model.dtype or model.quantization. "
        "model.check_gradient=false trains all the same."
    )


class _FixedRouting(TorchFunctionMode):
    """Every pass picks the first one's experts. Another pick is a jump, which no gradient predicts."""

    def __init__(self) -> None:
        super().__init__()
        self._picks: list[Tensor] = []

    def __enter__(self) -> "_FixedRouting":
        self._earlier = iter(list(self._picks))
        return super().__enter__()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk):
            return result
        if (picks := next(self._earlier, None)) is None:
            self._picks.append(picks := result.indices)
        return torch.return_types.topk((args[0].gather(-1, picks), picks))


class _Probe:
    def __init__(self, scorer: Scorer, tokenizer: PreTrainedTokenizerBase) -> None:
        self._scorer = replace(scorer, max_padding=0)  # so that the second branch attends as a real one does
        has_experts = any("experts" in name for name, _ in scorer.backbone.named_modules())
        self._routing = _FixedRouting() if has_experts else None
        ids = tokenizer.encode(_TEXT, add_special_tokens=False)[:TOKENS]
        fork, side = len(ids) // 2, len(ids) * 3 // 4  # two branches, as in a real pack
        self._turns = [
            Turn("", "", "", 0.0, ids[:1], ids[1:]),
            Turn("", "", "", 0.0, ids[:fork], ids[side:]),
        ]
        adapter = scorer.backbone.adapter_parameters(POLICY)
        # While an up matrix is 0, as in a new adapter, its down matrix has no gradient.
        self._weights = [weight for name, weight in adapter.items() if "_B" in name.rpartition(".lora")[2]]
        self._start = [weight.detach().clone() for weight in self._weights]

    @contextmanager
    def restoring(self) -> Iterator["_Probe"]:
        try:
            yield self
        finally:
            self._move(self._start, 0.0)

    def miss(self, effect: float) -> float:
        """A random direction shows what a gradient lacks, and the gradient's own shows what it adds."""
        if self._routing:
            self._response(self._start, 0.0)  # notes the experts that the unmoved policy picks
        generator = torch.Generator().manual_seed(0)
        noise = [torch.randn(weight.shape, generator=generator).to(weight) for weight in self._weights]
        size, response = self._size_for(noise, effect, 1e-3)
        if not response.isfinite().all() or not response.any():
            return 0.0  # the forward pass itself has failed, which the first step will report
        # The loss weighs each log-prob by its response, so that a random direction changes it much.
        weighting = response / response.norm()
        gradient = self._gradient(weighting)
        length = math.sqrt(sum(float(part.square().sum()) for part in gradient))
        if not 0 < length < math.inf:
            return 1.0
        misses = []
        # The response is measured anew, at another size, so that its rounding is not the weighting's.
        for direction, step in ((noise, 0.8 * size), (gradient, float(response.norm()) / length**2)):
            predicted = step * sum(float((g * d).sum()) for g, d in zip(gradient, direction, strict=True))
            changed = float(self._response(direction, step) @ weighting)
            misses.append(abs(changed - predicted) / max(abs(changed), abs(predicted)))
        return max(miss if math.isfinite(miss) else 1.0 for miss in misses)

    def _size_for(self, direction: list[Tensor], effect: float, size: float) -> tuple[float, Tensor]:
        for _ in range(8):
            response = self._response(direction, size)
            found = float(response.square().mean().sqrt())
            if 0.6 * effect < found < 1.4 * effect:
                break
            size *= min(effect / found, 30.0) if 0 < found < math.inf else 30.0 if found == 0 else 0.1
        return size, response

    @torch.no_grad()
    def _response(self, direction: list[Tensor], size: float) -> Tensor:
        """Each log-prob's change for a step of this size, as a central difference."""
        sides = []
        for step in (size, -size):
            self._move(direction, step)
            with self._routing or nullcontext():
                sides.append(torch.cat([scored.logprobs for scored in self._replies()]))
        return (sides[0] - sides[1]) / 2

    @torch.enable_grad()
    def _gradient(self, weighting: Tensor) -> list[Tensor]:
        self._move(self._start, 0.0)
        total, done = [torch.zeros_like(weight) for weight in self._weights], 0
        for scored in self._replies():
            loss = scored.logprobs @ weighting[done : done + len(scored.logprobs)]
            done += len(scored.logprobs)
            if loss.requires_grad:
                parts = torch.autograd.grad(loss, self._weights, materialize_grads=True)
                total = [whole + part for whole, part in zip(total, parts, strict=True)]
        return total

    def _replies(self) -> Iterator[ScoredReplies]:
        return self._scorer.replies(POLICY, self._turns, temperature=1.0)

    @torch.no_grad()
    def _move(self, direction: list[Tensor], step: float) -> None:
        for weight, start, part in zip(self._weights, self._start, direction, strict=True):
            weight.copy_(start + step * part if step else start)
