"""Proves on the real device that the backward pass belongs to the forward pass.

A library may swap in a kernel with no backward pass, or a wrong one, and training then goes on with no error.
So the policy moves a little in a few directions, and a loss's change is set beside what its gradient says.
"""

import math
import warnings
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
from modules.scoring.scorer import ScoredReplies, Scorer

_TEXT = (
    "The ferry leaves the north pier at seven, and the crossing takes two hours when the sea is calm. Most "
    "passengers sit on the upper deck, where tea is sold, and watch for the lighthouse. A bus meets every "
    "boat and drives along the coast to the market town, which has a hotel, a bank and three shops."
)
TOKENS = 64
LAST_POSITION = 4096  # near the start of a text, RoPE turns too little for a fault in it to show
# Of the change. docs/reference/card.md has the figures of right and of wrong gradients.
TOLERANCES = {torch.float32: 0.05, torch.float16: 0.15, torch.bfloat16: 0.25}
# The loss's change that a step aims at: enough to drown rounding, yet nearly linear. Where it proves not to
# be, float32 has digits left for smaller ones.
CHANGES = {torch.float32: (0.05, 2e-3, 1e-4), torch.float16: (0.4,), torch.bfloat16: (1.0,)}
STEP_SIZES = (1.0, 0.35, 2.5)  # any may meet rounding or curvature, so a direction fails only at all
FINEST_STEP = 0.12  # only for a loss that is curved, since rounding alone could make a wrong gradient fit
NEGLIGIBLE_SHARE = 0.01  # of the gradient's norm; such a part would need a step too long to be linear


def check_gradient(scorer: Scorer, tokenizer: PreTrainedTokenizerBase) -> float:
    """Returns how far a change was from its prediction at the worst, as a share of it. It leaves no trace."""
    dtype = scorer.backbone.dtype
    where = f"on {scorer.backbone.device} in {str(dtype).removeprefix('torch.')}"
    for change in CHANGES[dtype]:
        with _Probe(scorer, tokenizer).restoring() as probe:
            misses = probe.misses(change, TOLERANCES[dtype])
        largest = max(misses.values(), default=0.0)
        if largest <= TOLERANCES[dtype]:
            return largest
        worst = max(misses.keys() - probe.curved, key=misses.__getitem__, default="")
        if misses.get(worst, 0.0) > TOLERANCES[dtype]:
            raise UserError(
                f"The gradient is wrong {where}: along {worst}, a loss's change and the gradient's "
                f"prediction of it differed by {misses[worst]:.0%}. Some layer's backward pass does not "
                "match its forward pass. Remove any package or patch that replaces the model's kernels, or "
                "try another model.dtype or model.quantization. "
                "model.check_gradient=false trains all the same."
            )
    warnings.warn(
        f"The gradient could not be confirmed {where}: a loss's change missed its prediction by "
        f"{largest:.0%}, but was not in proportion to the step either."
        + " A short run with model.dtype=float32 checks it more finely."
        * (dtype != torch.float32),
        stacklevel=1,
    )
    return largest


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
        positions = getattr(scorer.backbone.config, "max_position_embeddings", None) or TOKENS
        first = max(0, min(positions, LAST_POSITION) - TOKENS)
        # With no padding, the second branch attends as a real one does.
        self._scorer = replace(scorer, micro_batch_tokens=2 * TOKENS, max_padding=0, first_position=first)
        self._routing: _FixedRouting | None = None
        self.curved: set[str] = set()  # directions whose slope depends on the step
        ids = tokenizer.encode(_TEXT, add_special_tokens=False)[:TOKENS]
        fork, side = len(ids) // 2, len(ids) * 3 // 4  # two branches, as in a real pack
        self._turns = [
            Turn("", "", "", 0.0, ids[:1], ids[1:]),
            Turn("", "", "", 0.0, ids[:fork], ids[side:]),
        ]
        adapter = scorer.backbone.adapter_parameters(POLICY)
        # While an up matrix is 0, as in a new adapter, its down matrix has no gradient.
        ups = {name: weight for name, weight in adapter.items() if "_B" in name.rpartition(".lora")[2]}
        self._weights = list(ups.values())
        self._kinds = [name.rpartition(".lora")[0].rpartition(".")[2] for name in ups]  # such as q_proj
        self._centre = self._start = [weight.detach().clone() for weight in self._weights]

    @contextmanager
    def restoring(self) -> Iterator["_Probe"]:
        try:
            yield self
        finally:
            self._centre = self._start
            self._move(self._start, 0.0)

    def misses(self, change: float, tolerance: float) -> dict[str, float]:
        """A random direction shows what a gradient lacks, and each layer kind's part what is wrong in it."""
        generator = torch.Generator().manual_seed(0)
        dither, noise = (
            [torch.randn(weight.shape, generator=generator).to(weight) for weight in self._weights]
            for _ in range(2)
        )
        size = self._size_for(dither, 2 * change)
        # Added to a 16-bit output, a new adapter's tiny change would always round away. Beside a larger one
        # it rounds up as often as down.
        self._centre = [start + size * part for start, part in zip(self._start, dither, strict=True)]
        if any("experts" in name for name, _ in self._scorer.backbone.named_modules()):
            self._routing = _FixedRouting()
            self._response(noise, 0.0)  # notes the experts that are picked at the centre
        response = self._response(noise, size)
        if not response.isfinite().all() or not response.any():
            return {}  # the forward pass itself has failed, which the first step will report
        # The loss weighs each log-prob by its response, so that the random direction changes it much.
        weighting = response / response.norm()
        gradient = self._gradient(weighting)
        if not 0 < (whole := _dot(gradient, gradient)) < math.inf:
            return {"any direction": 1.0}
        # The response is measured anew, at another size, so that its rounding is not the weighting's.
        steps = {"a random direction": (noise, 0.8 * size)}
        for kind in dict.fromkeys(self._kinds):
            part = [g if own == kind else 0 * g for g, own in zip(gradient, self._kinds, strict=True)]
            if (slope := _dot(part, part)) > NEGLIGIBLE_SHARE**2 * whole:
                steps[f"the gradient of {kind}"] = part, change / slope
        misses = dict.fromkeys(steps, 1.0)
        for name, (direction, step) in steps.items():
            predicted, slopes = step * _dot(gradient, direction), list[float]()
            for factor in (*STEP_SIZES, FINEST_STEP):
                if factor == FINEST_STEP:
                    if not _is_curved(slopes, predicted, tolerance / 2, self._scorer.backbone.dtype):
                        break
                    self.curved.add(name)
                slopes.append(float(self._response(direction, factor * step) @ weighting) / factor)
                misses[name] = min(misses[name], _gap(slopes[-1], predicted))
                if misses[name] <= tolerance:
                    break
        return misses

    def _size_for(self, direction: list[Tensor], change: float) -> float:
        size = 1e-3
        for _ in range(8):
            found = float(self._response(direction, size).norm())
            size *= min(change / found, 30.0) if 0 < found < math.inf else 30.0 if found == 0 else 0.1
            if change / 3 < found < 2 * change:
                break
        return size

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
        for weight, centre, part in zip(self._weights, self._centre, direction, strict=True):
            weight.copy_(centre + step * part if step else centre)


def _is_curved(slopes: list[float], predicted: float, tolerance: float, dtype: torch.dtype) -> bool:
    """In 16 bits rounding scatters them, so only a fall counts, or a rise away from the prediction."""
    if dtype == torch.float32:
        return any(_gap(slopes[0], slope) > tolerance for slope in slopes)
    usual, longest = abs(slopes[0]), abs(slopes[-1])
    return _gap(usual, longest) > tolerance and (longest < usual or usual > abs(predicted))


def _gap(one: float, other: float) -> float:
    return abs(one - other) / (max(abs(one), abs(other)) or 1.0) if math.isfinite(one + other) else 1.0


def _dot(first: list[Tensor], second: list[Tensor]) -> float:
    return float(torch.stack([(one * other).sum() for one, other in zip(first, second, strict=True)]).sum())
