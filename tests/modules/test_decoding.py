"""What can be shown of the card's decoding step without a card."""

import warnings
import weakref

import pytest
import torch

from datamodules.sampling import Prompt, SamplingSettings
from modules import LocalSampler
from modules.samplers.local.decoding import Decoder
from tests.modules.test_samplers import STOPS, assert_logprobs_match, converse
from tests.support.architectures import save_architecture
from tests.support.models import make_agent, save_tiny_model, tokens_run
from tests.support.operators import Operators, RecordedGraph, imitate_a_card

ENDLESS = SamplingSettings(1.0, 12, frozenset())
RARE_STOPS = SamplingSettings(1.0, 24, frozenset(range(20)))


def replies(agent, settings=RARE_STOPS, rows=5):
    turns = converse(agent, settings, rows=rows)
    return [turn.reply_ids for turn in turns], torch.cat([turn.sampled_logprobs for turn in turns])


def assert_same_replies(actual, expected):
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1], expected[1], atol=1e-4, rtol=0)


def one_step(agent, monkeypatch, context):
    """The operators of the last step of a reply."""
    step, counted = Decoder.step, []

    def counting(*args):
        with Operators() as operators:
            counted.append(operators)
            return step(*args)

    with monkeypatch.context() as patch, agent.sampler.session():
        patch.setattr(Decoder, "step", counting)
        prompts = [Prompt([50 + row] * context, row) for row in range(2)]
        agent.sampler.sample(prompts, SamplingSettings(1.0, 2, frozenset()))
    return counted[-1]


def test_a_step_of_36_blocks_has_under_1500_operators_and_casts_no_weight(tmp_path, monkeypatch):
    counts = []
    for blocks in (2, 3):
        source = save_tiny_model(tmp_path / str(blocks), "qwen2", num_hidden_layers=blocks)
        counts.append(
            one_step(make_agent(source, quantization="nf4", dtype="bfloat16"), monkeypatch, 8).counts
        )
    block = counts[1] - counts[0]
    print(counts[0].total() + 34 * block.total(), block)
    assert counts[0].total() + 34 * block.total() < 1500
    assert block["gemm_4bit"] == 7 and not block.keys() & {"to", "_to_copy", "copy_", "clone", "cat"}
    assert not counts[1].keys() & {"item", "_local_scalar_dense", "nonzero", "is_nonzero"}


def test_a_step_copies_no_keys_or_values(tmp_path, monkeypatch):
    shape = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128}
    agent = make_agent(save_tiny_model(tmp_path, **shape))
    short, long = (one_step(agent, monkeypatch, context).made_bytes for context in (10, 510))
    keys_and_values = 2 * 500 * (2 * 2 * 2 * 128 * 4)
    assert 0 < long - short < 0.05 * keys_and_values  # the scores, and the lists of slots


@pytest.mark.guard
def test_the_step_compiles_as_one_graph_and_not_again_as_contexts_grow(tiny_model, monkeypatch):
    agent, graphs = make_agent(tiny_model, quantization="nf4"), []
    expected = replies(agent, ENDLESS)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    compiled = torch.compile(Decoder.step, fullgraph=True, dynamic=False, backend=backend)
    monkeypatch.setattr(Decoder, "step", lambda decoder, rows, reach: compiled(decoder, rows, decoder.width))
    agent.sampler._context = 128
    assert_same_replies(replies(agent, ENDLESS), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "lfm2"])
def test_replayed_graphs_give_the_eager_replies(tmp_path, monkeypatch, model_type):
    agent = make_agent(save_architecture(tmp_path, model_type))
    agent.sampler._context = 160
    expected = replies(agent)
    imitate_a_card(monkeypatch)
    run = tokens_run(agent)
    with warnings.catch_warnings(action="error"):
        assert_same_replies(replies(agent), expected)
    assert RecordedGraph.replays > 30 and {8, 4} <= set(run)  # five rows are padded, and later leave


class Stale(RecordedGraph):
    """Goes on reading the tokens that it was captured with."""

    def replay(self):
        self.calls = [
            call
            for call in self.calls
            if call[0].overloadpacket.__name__ not in ("embedding", "index_select")
        ]
        super().replay()


class Uncapturable(RecordedGraph):
    def __torch_dispatch__(self, *args, **kwargs):
        raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("graph", "cause"), [(Stale, "first replay differed"), (Uncapturable, "not permitted")]
)
def test_a_graph_that_fails_gives_way_to_the_eager_step_and_says_so(tiny_model, monkeypatch, graph, cause):
    agent = make_agent(tiny_model)
    agent.sampler._context = 160
    expected = replies(agent)
    imitate_a_card(monkeypatch, graph)
    with pytest.warns(UserWarning, match=f"without CUDA graphs.*{cause}") as warned:
        assert_same_replies(replies(agent), expected)
    assert len(warned) == 1 and RecordedGraph.replays <= 1


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_a_stop_string_ends_a_reply_where_it_would_without_waiting_for_a_look(
    tmp_path, monkeypatch, model_type
):
    agent = make_agent(save_architecture(tmp_path, model_type), sampler=LocalSampler(cuda_graphs=False))
    settings = SamplingSettings(1.0, 24, STOPS & {1, 2}, stop_strings=("e", "o"))
    expected = replies(agent, settings)
    imitate_a_card(monkeypatch)
    assert len({len(reply) % 4 for reply in expected[0]}) > 2
    assert_same_replies(replies(agent, settings), expected)


def test_the_cache_is_freed_as_the_rollout_ends_without_waiting_for_the_collector(tiny_model, monkeypatch):
    agent = make_agent(tiny_model)
    imitate_a_card(monkeypatch)
    with agent.sampler.session():
        agent.sampler.sample([Prompt([50, 51], 0)], SamplingSettings(1.0, 3, frozenset()))  # in mid-proof
        pool = weakref.ref(agent.sampler._pool)
    assert pool() is None


def test_a_new_rollout_casts_the_adapter_anew(tiny_model):
    agent = make_agent(tiny_model)
    assert_logprobs_match(agent)
    for weight in agent.backbone.adapter_parameters("default").values():
        weight.data *= -2
    assert_logprobs_match(agent)


def test_a_cache_that_is_too_small_is_announced_once(tiny_model):
    with pytest.warns(UserWarning, match="held only .* of 5 prompts.*data.parallel_episodes") as warned:
        converse(make_agent(tiny_model, sampler=LocalSampler(60)), ENDLESS)
    assert len(warned) == 1


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_a_card_without_triton_attends_to_copies_with_the_same_result(tmp_path, monkeypatch, model_type):
    monkeypatch.setattr("modules.samplers.local.in_place.bags_serve", lambda query: False)
    monkeypatch.setattr("modules.samplers.local.in_place.MAX_COPIED_KEYS", 64)  # one or two rows at a time
    agent = make_agent(save_architecture(tmp_path, model_type))
    assert agent.backbone.path == "trees"
    assert_logprobs_match(agent)


@pytest.mark.guard
def test_without_triton_a_graph_copies_little_more_than_its_rows_hold(tiny_model, monkeypatch):
    agent, settings = make_agent(tiny_model), SamplingSettings(1.0, 16, frozenset())
    expected, step, reaches = replies(agent, settings), Decoder.step, set()
    imitate_a_card(monkeypatch)
    monkeypatch.setattr("modules.samplers.local.in_place.bags_serve", lambda query: False)
    monkeypatch.setattr("modules.samplers.local.decoding.SHORTEST_REACH", 32)
    monkeypatch.setattr(Decoder, "step", lambda *args: reaches.add(args[2]) or step(*args))
    with warnings.catch_warnings(action="error"):
        assert_same_replies(replies(agent, settings), expected)
    assert reaches == {32, 48, 64, 96} and RecordedGraph.replays > 10  # the context has room for 4,096
