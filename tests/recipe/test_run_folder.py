import json

import pytest
import torch

from recipe.analysis.results import COLUMNS
from tests.support.runs import Run, overlay, small_run


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    options = overlay("turn_ppo") | {
        "data.demos": 64,
        "data.group_size": 2,
        "kl.coef": 0.5,
        "model.max_grad_norm": None,
    }
    return small_run(tiny_model, tmp_path_factory.mktemp("a folder with spaces"), options)


def test_the_folder_holds_what_the_docs_list(run):
    files = {str(path.relative_to(run.path)) for path in run.path.rglob("*") if path.is_file()}
    episodes = [f"{kind}-{epoch:04d}" for kind in ("train", "val") for epoch in range(4)] + ["val-start"]
    assert {file for file in files if not file.startswith(("adapter/", ".lock"))} == {
        "config.yaml",
        "content.json",
        "metrics.csv",
        "report.html",
        "checkpoints/last.ckpt",
        "checkpoints/best.ckpt",
        "checkpoints/previous.ckpt",
        "checkpoints/sft.ckpt",
        *(f"episodes/{name}.jsonl" for name in episodes),
    }
    assert {"adapter/adapter_model.safetensors", "adapter/tokenizer.json"} <= files
    assert all(run.metric(name) for name in COLUMNS)
    assert len({(run.path / file).stat().st_mode for file in files - {".lock"}}) == 1


def test_the_checkpoint_holds_no_base_weight_and_no_code(run):
    checkpoint = torch.load(run.checkpoint, weights_only=True)
    assert checkpoint["format"] == 1
    assert all(".lora_" in name or name.startswith("value_head.") for name in checkpoint["state_dict"])


def test_metrics_and_advantages_can_be_recomputed_from_the_episode_file(run):
    episodes = run.episodes("train-0003")
    assert {(e["format"], e["epoch"], e["phase"]) for e in episodes} == {(1, 3, "rl")}
    assert run.metric("train/return")[3] == pytest.approx(sum(e["return"] for e in episodes) / 8)
    turns = [turn for episode in episodes for turn in episode["turns"]]
    penalty = sum(turn["kl_penalty"] for turn in turns) / len(turns)
    assert penalty != 0
    assert run.metric("kl/reference")[3] == pytest.approx(penalty / 0.5, abs=1e-6)
    for episode in episodes:
        next_value = advantage = 0.0
        for turn in reversed(episode["turns"]):
            delta = turn["reward"] - turn["kl_penalty"] + 0.99 * next_value - turn["value"]
            next_value, advantage = turn["value"], delta + 0.99 * 0.9 * advantage
            assert turn["advantage"] == pytest.approx(advantage, abs=1e-5)


def test_training_tasks_are_fresh_and_held_out_ones_fixed(run):
    def tasks(name):
        return [episode["task"] for episode in run.episodes(name)]

    assert tasks("val-start") == tasks("val-0003")
    assert len({task for epoch in range(4) for task in tasks(f"train-{epoch:04d}")}) == 64 + 3 * 4
    assert tasks("train-0002")[::2] == tasks("train-0002")[1::2]


@pytest.mark.guard
def test_the_saved_config_repeats_the_run_in_a_new_folder(run):
    again = Run(["fit", "--config", str(run.path / "config.yaml")])
    assert again.path != run.path
    assert again.agent.options.max_grad_norm is None
    assert again.episodes("train-0003") == run.episodes("train-0003")


@pytest.mark.guard
def test_a_lightning_logger_gets_one_row_an_epoch(tiny_model, tmp_path):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": str(tmp_path), "name": "own"}}
    run = small_run(tiny_model, tmp_path, {"trainer.logger": json.dumps(logger)})
    expected = run.metric("val/reply_tokens")
    run.path = tmp_path / "own" / "version_0"
    assert run.metric("val/reply_tokens") == expected
    assert len((run.path / "metrics.csv").read_text().splitlines()) == 6


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.guard
def test_no_held_out_webshop_product_is_trained_on(tiny_model, tmp_path, seed):
    options = {
        "seed_everything": seed,
        "trainer.max_epochs": 2,
        "trainer.limit_train_batches": 1,
        "data.env": "envs.WebShop",
        "data.env.layout": "compact",
        "data.max_turns": 1,
        "data.max_reply_tokens": 1,
        "data.demos": 100,
        "data.episodes_per_epoch": 60,
        "data.val_episodes": 60,
    }
    fit, test = (small_run(tiny_model, tmp_path, options, command) for command in ("fit", "test"))
    train = fit.episodes("train-0000") + fit.episodes("train-0001")
    splits = [
        {e["task"][:8] for e in split} for split in (train, fit.episodes("val-start"), test.episodes("test"))
    ]
    assert min(map(len, splits)) > 20
    assert len(set.union(*splits)) == sum(map(len, splits))
