"""Holds the fast path to the model's own forward pass, on the real weights, and says which path runs."""

import warnings

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from datamodules.episode import Turn
from datamodules.sampling import Prompt, SamplingSettings
from modules.model import loading
from modules.model.architecture import PATHS, ModelPath, windowed_layers
from modules.model.backbone import POLICY, Backbone
from modules.model.targets import fused_experts_share, unquantised_share
from modules.samplers import LocalSampler
from modules.scoring.scorer import Scorer

# Mean differences of a token's log-prob, in nats. SmolLM2-135M's is about 0.03 in bfloat16.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.25}
_SETTINGS = SamplingSettings(temperature=1.0, max_tokens=3, stop_token_ids=frozenset())


def settle_path(backbone: Backbone, tokenizer: PreTrainedTokenizerBase) -> None:
    """A model that the fast path gets wrong, or fails on, takes the plain one."""
    if backbone.path == "plain":
        return
    try:
        reason = _fault(backbone, tokenizer)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        reason = f"the fast path fails on it with {type(error).__name__}: {first_line}"
    if reason:
        backbone.take_plain_path(reason)


def describe_path(
    config: PreTrainedConfig,
    path: ModelPath,
    why_plain: str,
    quantized: bool,
    trust_remote_code: bool = False,
) -> str:
    text = f"This {config.model_type} model gets {PATHS[path]}"
    if why_plain:
        text += f", because {why_plain}"
    skeleton = loading.skeleton(config, trust_remote_code)
    text += f". {unquantised_share(skeleton) if quantized else 1:.0%} of its weights stay unquantised."
    if experts := fused_experts_share(skeleton):
        text += f" Its experts, which are {experts:.0%} of its weights, get no adapter and are not trained."
    return text


@torch.no_grad()
def _fault(backbone: Backbone, tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Two turns of two sequences that share an opening are sampled, scored in a pack, and run plainly."""
    ids = tokenizer.encode(
        "One ferry left the pier at seven and came back at noon.", add_special_tokens=False
    )
    sampler, turns, contexts = (
        LocalSampler(cache_tokens=64, cuda_graphs=False),
        [],
        [ids[:6], ids[:3] + ids[7:9]],
    )
    sampler.attach(backbone, tokenizer)
    for _ in range(2):
        with warnings.catch_warnings(action="ignore"):  # the run's own sampler will give them
            samples = sampler.sample([Prompt(context, len(context)) for context in contexts], _SETTINGS)
        for context, sample in zip(contexts, samples, strict=True):
            logprobs = torch.tensor(sample.logprobs)
            turns.append(Turn("", "", "", 0.0, context, sample.token_ids, sampled_logprobs=logprobs))
        contexts = [turn.context_ids + turn.reply_ids + ids[9:11] for turn in turns]
    if windowed_layers(backbone.config) and not any(sampler.windows):
        return "its layers do not tell attention their window"
    packed = Scorer(backbone, 64).logprobs(POLICY, turns, 1.0)
    gaps = []
    for first, last in zip(turns[:2], turns[2:], strict=True):
        row = torch.tensor(last.context_ids + last.reply_ids, device=backbone.device)
        plain = backbone.logits(backbone.hidden_states(POLICY, row[:-1])).log_softmax(-1)
        own = plain.gather(-1, row[1:, None])[:, 0].cpu()
        for turn in (first, last):
            expected = own[len(turn.context_ids) - 1 :][: len(turn.reply_ids)]
            gaps.append(torch.stack([turn.sampled_logprobs, packed[turn]]) - expected)
    gap = float(torch.cat(gaps, 1).abs().mean(1).max())
    if gap <= TOLERANCES[backbone.dtype]:
        return None
    return f"the fast path's log-probs were {gap:.2g} nats a token from its own"
