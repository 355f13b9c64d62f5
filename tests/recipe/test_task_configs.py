"""Each shipped task trains through `fit`, in its real environment. ALFWorld's is tested beside its extra."""

import shutil

import pytest

from recipe.cpu_overlay import with_cpu_overlays
from tests.support.runs import ROOT, Run, flags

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
@pytest.mark.parametrize("task", ["webshop", "sokoban", "textworld", "swegym"])
def test_it_passes_through_all_three_phases(tmp_path, task):
    options = {**FEW, "trainer.default_root_dir": str(tmp_path)}
    if task == "textworld":
        options |= {"data.env.cache_dir": str(tmp_path), "data.env.train_games": 2}
    if task == "swegym" and not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap")
    args, _ = with_cpu_overlays(["fit", f"--config={ROOT}/configs/{task}.yaml"])
    run = Run([*args, *flags(options)])
    epochs = [run.episodes(f"train-000{epoch}") for epoch in range(3)]
    assert [episodes[0]["phase"] for episodes in epochs] == ["sft", "critic_warmup", "rl"]
    assert all(episode["return"] > 0 for episode in epochs[0])
    assert not any(run.metric("train/errors").values()) and not any(run.metric("val/errors").values())
    assert run.metric("policy/grad_norm")[2] > 0
