"""Decoding speed with long contexts, beside transformers' `generate` and its continuous batching."""

import random
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from jsonargparse import auto_cli
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, LogitsProcessorList

from benchmarks.shapes import model_source
from benchmarks.training import DEVICE, in_new_process
from datamodules.sampling import Prompt, SamplingSettings
from modules import Agent
from modules.model import loading
from recipe.api import quieten_libraries

STEPS = 16
PREFILL_TOKENS, PAGE_TOKENS = 2048, 256
SAMPLING = {"do_sample": True, "top_k": 0, "eos_token_id": -1, "pad_token_id": 0}

Contexts = list[list[int]]


def ours(model: str, quantization: Any, contexts: Contexts) -> float:
    """Each function gives the seconds of one step. Here the first reads each prompt's last token again."""
    quieten_libraries()
    agent = Agent(model, quantization=quantization, free_gib=8 if DEVICE.type == "cpu" else None)
    agent.load_weights(DEVICE, 2 * len(contexts[0]), len(contexts))
    prompts = [Prompt(context, seed) for seed, context in enumerate(contexts)]
    seconds = []
    with agent.sampler.session():
        for _ in range(4):  # the first reads the prompts, and captures any graph
            started = time.perf_counter()
            agent.sampler.sample(prompts, SamplingSettings(1.0, STEPS, frozenset()))
            seconds.append((time.perf_counter() - started) / STEPS)
    return statistics.median(seconds[1:])


def generate(model: str, quantization: Any, contexts: Contexts) -> float:
    times = []

    def note(input_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        logits[0, 0].item()  # waits for the card
        times.append(time.perf_counter())
        return logits

    ids = torch.tensor(contexts, device=DEVICE)
    config = GenerationConfig(max_new_tokens=STEPS, prefill_chunk_size=PREFILL_TOKENS // len(ids), **SAMPLING)
    _with_adapter(model, quantization).generate(
        ids, config, LogitsProcessorList([note]), attention_mask=torch.ones_like(ids)
    )
    return _median_gap(times)


def continuous_batching(model: str, quantization: Any, contexts: Contexts) -> float:
    """Timed while every prompt has been read and none has ended."""
    steps = STEPS + 2 * len(contexts)
    pages = len(contexts) * (2 + (len(contexts[0]) + steps) // PAGE_TOKENS)
    outputs = _with_adapter(model, quantization).generate_batch(
        contexts,
        GenerationConfig(max_new_tokens=steps, **SAMPLING),
        ContinuousBatchingConfig(num_blocks=2 * pages, max_batch_tokens=PREFILL_TOKENS),
        record_timestamps=True,
    )
    stamps = [output.timestamps for output in outputs.values()]
    first, last = max(own[0] for own in stamps), min(own[-1] for own in stamps)
    return _median_gap([stamp for stamp in stamps[0] if first <= stamp <= last])


def _with_adapter(model: str, quantization: Any) -> Any:
    quieten_libraries()
    dtype = loading.compute_dtype("auto", DEVICE, loading.load_config(model))
    base = loading.load_base(model, quantization, dtype, DEVICE)
    return get_peft_model(base, LoraConfig(r=16, target_modules="all-linear")).get_base_model().eval()


def _median_gap(times: list[float]) -> float:
    return statistics.median(later - earlier for earlier, later in pairwise(times))


def _first_blocks(source: str, blocks: int, folder: Path) -> str:
    AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=blocks).save_pretrained(folder)
    loading.load_tokenizer(source).save_pretrained(folder)
    return str(folder)


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    blocks: int | None = None,
    batches: tuple[int, ...] = (1, 8, 32),
    context: int = 2000,
    quantization: loading.Quantization = "nf4" if DEVICE.type == "cuda" else "none",
) -> None:
    """Tokens a second with a LoRA adapter of rank 16, on contexts that share nothing. Prefill is not timed.

    Args:
        model: A base model, or one of the random ones in benchmarks/shapes.py.
        blocks: Keeps only its first blocks, because a CPU takes long to read the prompts.
        batches: The numbers of rows.
        context: Tokens in each prompt.
        quantization: On a CPU `nf4` would flatter us, since only we keep dequantised copies.
    """
    with tempfile.TemporaryDirectory() as folder:
        source = model_source(model, Path(folder))
        source = _first_blocks(source, blocks, Path(folder) / "cut") if blocks else source
        for batch in batches:
            draws = random.Random(0)
            contexts = [[draws.randrange(100, 2000) for _ in range(context)] for _ in range(batch)]
            rates = {
                way.__name__: batch / in_new_process(way, source, quantization, contexts)
                for way in (ours, generate, continuous_batching)
            }
            print(
                f"batch {batch}:", ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items()), "tokens/s"
            )


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
