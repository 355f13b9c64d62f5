"""Run by the pretend card's launcher: the main config on a tiny Qwen3, and a count of transfers."""

import ctypes
import itertools
import json
import os
import sys
import warnings
from pathlib import Path

import torch
from transformers import AutoConfig

from datamodules.sampling import Prompt, SamplingSettings
from modules.model.random_model import save_random_model
from recipe.api import quieten_libraries
from tests.modules.test_samplers import assert_logprobs_match
from tests.support.architectures import save_architecture
from tests.support.models import SHAPE, make_agent
from tests.support.runs import ROOT, SMALL_RUN, Run, flags
from tests.support.templates import tokenizer_with


def transfers():
    [library] = {
        line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "simcuda-" in line
    }
    return sum(ctypes.c_long.in_dll(ctypes.CDLL(library), f"sim_{name}").value for name in ("h2d", "d2h"))


def transfers_in_8_steps(agent):
    """While replies end at different times, and the batch shrinks."""
    counts = []
    prompts = [Prompt([50 + row] * (5 + row), row) for row in range(12)]
    for tokens in (8, 8, 16, 24):
        with agent.sampler.session():
            before = transfers()
            samples = agent.sampler.sample(prompts, SamplingSettings(1.0, tokens, frozenset(range(20))))
            counts.append(transfers() - before)
    assert max(len(sample.token_ids) for sample in samples) == 24
    return max(counts[2] - counts[1], counts[3] - counts[2])


def convolve(inputs, weight, kernel_size, bias, stride, padding, dilation):
    on_host = (None if tensor is None else tensor.cpu() for tensor in (inputs, weight, bias))
    return torch.nn.functional.conv2d(*on_host, stride, padding, dilation, inputs.shape[1]).to(inputs.device)


def main(folder):
    library = torch.library.Library("aten", "IMPL")
    library.impl(
        "_conv_depthwise2d", convolve, "CUDA"
    )  # only CUDA has this operator, so the pretend card lacks it
    quieten_libraries()
    source, tokenizer = str(folder / "model"), tokenizer_with("qwen3")
    save_random_model(
        Path(source), AutoConfig.for_model("qwen3", vocab_size=len(tokenizer), **SHAPE), tokenizer
    )
    options = {
        name: value for name, value in SMALL_RUN.items() if not name.endswith(("accelerator", "ization"))
    }
    options |= {"model.base_model": source, "model.critic_layers": 1, "model.sft_lr": 3e-3, "data.demos": 8}
    options |= {"trainer.default_root_dir": str(folder), "data.max_context_tokens": 128}
    options |= {"data.save_token_ids": True}
    options |= {"data.env": "tests.support.stopping.Restless"}  # its rewards always differ
    options |= {
        "trainer.check_val_every_n_epoch": 1
    }  # or only the run that stops would draw for a validation
    args = ["fit", f"--config={ROOT}/configs/webshop.yaml", *flags(options)]
    with warnings.catch_warnings(record=True, action="always") as warned:
        whole = Run(args)
    stopped = Run([*args, "--trainer.max_epochs=3"])
    torch.cuda.mem_get_info = lambda *_: (2**31, 12 * 2**30)
    resumed = Run(["fit", f"--ckpt_path={stopped.path}", "--trainer.max_epochs=4"])
    torch.testing.assert_close(resumed.agent.state_dict(), whole.agent.state_dict(), atol=0, rtol=0)
    tested = Run(["test", f"--ckpt_path={resumed.path}"])
    agent = make_agent(source, "cuda", quantization="nf4")
    assert_logprobs_match(agent, 0.25)
    made = itertools.count(step=2**20)  # as if bitsandbytes dequantised every weight
    torch.cuda.memory_stats = lambda _: {"allocated_bytes.all.allocated": next(made)}
    copying = make_agent(source, "cuda", quantization="nf4", free_gib=16)
    assert len(copying.sampler.copied_layers) == 14
    assert_logprobs_match(copying, 0.25)
    for model_type in os.environ["ARCHITECTURES"].split():
        other = make_agent(save_architecture(folder / model_type, model_type), "cuda", quantization="nf4")
        assert other.backbone.path != "plain", other.backbone.why_plain
        assert_logprobs_match(other, 0.25)
    return {
        "dtype": str(whole.agent.backbone.dtype),
        "path": whole.agent.backbone.path,
        "swapped_kernels": whole.agent.backbone.causal_lm.use_kernels,
        "phases": [whole.episodes(f"train-000{epoch}")[0]["phase"] for epoch in range(4)],
        "model_type": whole.agent.backbone.config.model_type,
        "prompts": [
            tokenizer.decode(turn["context_ids"])
            for name in ("train-0000", "train-0001", "train-0002", "val-0003")
            for episode in whole.episodes(name)
            for turn in episode["turns"]
        ],
        "grad_norms": [
            min(whole.metric(f"{part}/grad_norm").values()) for part in ("sft", "policy", "critic")
        ],
        "first_kl": whole.metric("kl/reference")[2],
        "free_gib": [run.agent.sizing.free_gib for run in (whole, resumed)],
        "tested": len(tested.episodes("test")),
        "warnings": [str(warning.message) for warning in warned],
        "transfers_in_8_steps": transfers_in_8_steps(agent),
    }


if __name__ == "__main__":
    Path(sys.argv[1], "found.json").write_text(json.dumps(main(Path(sys.argv[1]))))
