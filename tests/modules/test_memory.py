"""The estimate against measured allocations, and what the peak may depend on."""

import pytest
import torch

from benchmarks.memory import GIB, branching, filling, make_agent, measured_and_estimated
from benchmarks.shapes import config_of, tokenizer_for_workloads
from benchmarks.tensor_peak import TensorPeak
from benchmarks.training import train
from benchmarks.workloads import FixedLengthSampler, Workload
from datamodules.sampling import Prompt, SamplingSettings
from modules.memory.estimate import estimate_memory
from modules.model.loading import load_config
from modules.model.random_model import save_random_model
from modules.scoring import scorer as scoring

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="cuBLAS's workspace outweighs a tiny model")


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    tokenizer = tokenizer_for_workloads()

    def save_shape(**changes):
        folder, config = tmp_path_factory.mktemp("shape"), config_of("small-shape", **changes)
        save_random_model(folder, config, tokenizer)
        return str(folder)

    return save_shape


UNCHECKPOINTED = {"activation_checkpointing": False}
UNGROUPED = {"num_key_value_heads": 4}
# By what sets the peak: the model's shape, the workload, the cache's tokens and the agent's options.
CASES = {
    "activations": ({}, branching, 1024, UNCHECKPOINTED),
    "copied keys": (UNGROUPED, branching, 1024, UNCHECKPOINTED | {"dtype": "bfloat16"}),
    "logits": ({"vocab_size": 2**17, "hidden_size": 64}, filling, 1024, {}),
    "one block": ({"intermediate_size": 1024}, filling, 1024, {"quantization": "none", "critic_layers": 1}),
    "cache": (UNGROUPED, filling, 32768, {"dequantized_gib": 1}),
}


@pytest.mark.parametrize(
    "case", [name if name == "activations" else pytest.param(name, marks=pytest.mark.guard) for name in CASES]
)
@pytest.mark.guard
def test_the_estimate_is_a_little_above_the_measured_peak(save, monkeypatch, case):
    shape, workload, cache_tokens, options = CASES[case]
    model = save(**{"num_hidden_layers": 3, "hidden_size": 128, "intermediate_size": 384, **shape})
    # An episode's few reply tokens then fill a chunk, as a real vocabulary's do.
    monkeypatch.setattr(scoring, "LOGITS_PER_CHUNK", 8 * load_config(model).vocab_size)
    agent = make_agent(model, 512, sampler=FixedLengthSampler(cache_tokens), **options)
    measured, estimated = measured_and_estimated(agent, workload(512), 512)
    assert measured < estimated < 1.25 * measured


def test_the_cache_bounds_the_keys_that_a_rollout_copies(save):
    agent = make_agent(save(num_hidden_layers=1), 512, sampler=FixedLengthSampler(1024))
    agent.load_weights(torch.device("cpu"))
    prompts = [Prompt([5] * 500, seed) for seed in range(64)]
    with torch.profiler.profile(record_shapes=True) as profile:
        agent.sampler.sample(prompts, SamplingSettings(1.0, 2, frozenset()))
    keys = [e.input_shapes[1] for e in profile.events() if e.name == "aten::scaled_dot_product_attention"]
    assert 512 < max(rows * length for rows, _, length, _ in keys) <= 1024


@pytest.mark.slow
def test_ten_times_the_episodes_need_no_more_memory(save):
    model = save(num_hidden_layers=2)

    def peak(tasks):
        meter, agent = TensorPeak(), make_agent(model, 256, sampler=FixedLengthSampler(512))
        workload = Workload(turns=2, opening=40, observation=20, reply=2, tasks=tasks, group_size=4)
        train(agent, workload.data(agent.tokenizer, parallel_episodes=8), False, 1, [meter])
        return meter.bytes

    assert peak(40) < 1.1 * peak(4)


@pytest.mark.parametrize(
    ("shape", "parameters"), [("qwen2.5-3b-shape", 3.09e9), ("qwen2.5-7b-shape", 7.61e9)]
)
def test_an_unquantised_base_weighs_what_qwen_publishes(shape, parameters):
    agent = make_agent(shape, 4096, dtype="bfloat16", quantization="none")
    estimate = estimate_memory(
        config_of(shape), agent.options, agent.has_critic, 4096, 32, torch.device("cuda")
    )
    assert estimate.base == pytest.approx(2 * parameters, abs=0.02 * GIB)


def test_the_benchmark_sizes_the_default_cache_for_the_context_that_it_estimates(save):
    agent = make_agent(save(num_hidden_layers=1), 128)
    measured_and_estimated(agent, filling(128), 128)
    assert agent.sampler.capacity == 2 * 128
