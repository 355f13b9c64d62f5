"""The card's kernel in Triton's interpreter and through its compiler, and what happens when it fails."""

import os
import subprocess
import sys

import pytest

from modules.samplers.local.in_place import StepLayout
from tests.modules.test_samplers import assert_logprobs_match
from tests.support.models import make_agent
from tests.support.runs import ROOT, slow

pytest.importorskip("triton")


def run_check(*args, **variables):
    script = ROOT / "tests" / "support" / "triton_checks.py"
    return subprocess.check_output([sys.executable, "-P", script, *args], env=os.environ | variables)


@pytest.mark.guard
def test_it_equals_attention_written_out_for_each_head():
    run_check("interpret", TRITON_INTERPRET="1")


@pytest.mark.parametrize(
    "case",  # the capability, the type, a head's width, and the query heads that share a key head
    ["75 fp16 128 2", *map(slow, ["75 fp16 128 7", "86 bf16 128 8", "86 fp32 128 2", "89 bf16 512 8"])],
)
@pytest.mark.guard
def test_it_compiles_for_consumer_cards_and_spills_no_registers(tmp_path, case):
    spilled = int(run_check(*case.split(), TRITON_CACHE_DIR=str(tmp_path)))
    assert spilled <= (128 if "512" in case else 0)  # bytes a thread; only Gemma 4 has heads so wide


def by_bags(agent):
    def attend(query, keys, values, table, positions, scale, how):
        layout = StepLayout(agent.sampler._pool, table, positions, None)
        return layout._attend_by_bags(query, keys, values, scale, how)

    return attend


@pytest.mark.parametrize(("factor", "is_kept"), [(1.0, True), (1.1, False), (float("nan"), False)])
def test_a_kernel_is_used_only_if_it_proves_right(tiny_model, monkeypatch, recwarn, factor, is_kept):
    agent = make_agent(tiny_model)
    right = by_bags(agent)
    monkeypatch.setattr(
        "modules.samplers.local.triton_attention.attend_in_pool", lambda *args: factor * right(*args)
    )
    agent.sampler._kernel.in_use = True
    assert_logprobs_match(agent)
    assert agent.sampler._kernel.in_use == is_kept
    assert any("without its Triton kernel" in str(warning.message) for warning in recwarn) != is_kept
