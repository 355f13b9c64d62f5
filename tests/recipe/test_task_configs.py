"""Each shipped task trains through `fit`, in its real environment. ALFWorld's is tested beside its extra."""

import shutil

import pytest

from recipe.config.cpu_overlay import with_cpu_overlays
from tests.support.runs import ROOT, Run, flags, overlay, slow

pytestmark = pytest.mark.guard

FEW = {
    "trainer.accelerator": "cpu",
    "trainer.max_epochs": 3,
    "trainer.enable_progress_bar": False,
    "model.base_model": "builtin-tiny",
    "model.entropy_coef": 0.01,  # this model earns nothing, which alone would give no gradient
    "data.demos": 2,
    "data.episodes_per_epoch": 2,
    "data.val_episodes": 1,
    "data.max_reply_tokens": 2,
    "data.max_context_tokens": 8192,  # its tokens are bytes
    "data.env_lifetime": 2,  # so that workers are replaced too
}


@pytest.mark.filterwarnings("ignore:.*longer than data.max_reply_tokens")
@pytest.mark.parametrize("task", ["webshop", "sokoban", slow("textworld"), "swegym", slow("babyai")])
def test_it_passes_through_all_three_phases(tmp_path, task):
    options = {**FEW, "trainer.default_root_dir": str(tmp_path)}
    if task == "textworld":
        options |= {"data.env.cache_dir": str(tmp_path), "data.env.train_games": 2}
    if task == "babyai":
        options |= {"data.max_turns": 20}
    if task == "swegym" and not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap")
    args, _ = with_cpu_overlays(["fit", f"--config={ROOT}/configs/{task}.yaml"])
    run = Run([*args, *flags(options)])
    epochs = [run.episodes(f"train-000{epoch}") for epoch in range(3)]
    assert [episodes[0]["phase"] for episodes in epochs] == ["sft", "critic_warmup", "rl"]
    assert all(episode["return"] > 0 for episode in epochs[0])
    assert not any(run.metric("train/errors").values()) and not any(run.metric("val/errors").values())
    assert run.metric("policy/grad_norm")[2] > 0


@pytest.mark.filterwarnings("ignore:.*longer than data.max_reply_tokens")
@pytest.mark.parametrize("algorithm", [None, "token_ppo", "grpo"])
def test_the_cpus_webshop_recipe_takes_other_algorithms_too(tmp_path, algorithm):
    options = (overlay(algorithm) if algorithm else {}) | FEW
    options |= {"trainer.default_root_dir": str(tmp_path), "trainer.max_epochs": 2}
    options |= {"data.env.catalogue": "builtin", "data.group_size": 2, "data.max_turns": 2}
    options |= {"phases.sft_epochs": 1, "model.critic_layers": 2, "data.env.layout": "compact"}
    run = Run(["fit", f"--config={ROOT}/configs/webshop_135m.yaml", *flags(options)])
    assert [episode["phase"] for episode in run.episodes("train-0001")] == ["rl", "rl"]
    assert bool(run.metric("critic/loss")) == (algorithm != "grpo")
