"""The card's code on a pretend card, which has CUDA's device and autocast rules, and none of its kernels."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.runs import ROOT, slow

LAUNCHER = Path(os.environ.get("RECIPE_TEST_DATA", "")) / "simcuda" / "simcuda.py"
NO_THINKING = "<think>\n\n</think>\n\n"

pytestmark = [
    pytest.mark.guard,
    pytest.mark.skipif(not LAUNCHER.is_file(), reason="RECIPE_TEST_DATA names no folder with simcuda/"),
    pytest.mark.skipif(bool(torch.version.cuda), reason="the pretend card needs a CPU build of torch"),
]


@pytest.mark.parametrize(
    ("capability", "dtype", "others"),
    [slow("75", "float16", "gemma2 lfm2"), ("86", "bfloat16", "qwen3_5_text")],
)
def test_all_three_phases_a_resume_and_test_run_offline(tmp_path, capability, dtype, others):
    variables = os.environ | {"SIM_SM": capability, "HF_HUB_OFFLINE": "1", "ARCHITECTURES": others}
    command = [sys.executable, LAUNCHER, "tests.support.on_pretend_card", tmp_path]
    subprocess.run(command, cwd=ROOT, env=variables, check=True)
    found = json.loads((tmp_path / "found.json").read_text())
    prompts = found.pop("prompts")
    print(found)
    # Qwen3's template turns thinking off with an empty block, which it drops from the earlier turns.
    assert found["model_type"] == "qwen3" and max(prompt.count("assistant") for prompt in prompts) > 1
    assert all(prompt.endswith(f"<|im_start|>assistant\n{NO_THINKING}") for prompt in prompts)
    assert {prompt.count(NO_THINKING) for prompt in prompts} == {1}
    assert (found["dtype"], found["path"], found["swapped_kernels"]) == (f"torch.{dtype}", "trees", False)
    assert found["phases"] == ["sft", "critic_warmup", "rl", "rl"]
    assert min(found["grad_norms"]) > 0 and found["first_kl"] == 0 and found["tested"] == 4
    assert found["free_gib"] == [9.75, 9.75]
    assert sum("without CUDA graphs" in warning for warning in found["warnings"]) == 1
    assert 2 <= found["transfers_in_8_steps"] <= 4
