import hashlib

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from envs import Sokoban
from modules.model import tiny_model
from tests.support.runs import ROOT, Run, flags


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(tiny_model, "cache_folder", lambda: tmp_path)


def test_its_weights_and_token_ids_are_those_that_saved_adapters_fit():
    folder = tiny_model.tiny_model_folder()
    digest = hashlib.sha256(repr(sorted(AutoTokenizer.from_pretrained(folder).get_vocab().items())).encode())
    for name, weight in sorted(AutoModelForCausalLM.from_pretrained(folder).state_dict().items()):
        digest.update(name.encode() + weight.numpy().tobytes())
    assert digest.hexdigest()[:16] == "fdc733474ac39fca"


def test_building_it_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    tiny_model.tiny_model_folder()
    assert torch.equal(torch.get_rng_state(), before)


def test_every_board_has_its_cells_at_the_same_positions():
    tokenizer, env = AutoTokenizer.from_pretrained(tiny_model.tiny_model_folder()), Sokoban()
    boards = [env.reset(seed=seed)[0] for seed in range(50)]
    assert [tokenizer.decode(tokenizer.encode(board)) for board in boards] == boards
    assert len({len(tokenizer.encode(board)) for board in boards}) == 1


def test_its_config_passes_through_all_three_phases(tmp_path):
    options = {
        "config": str(ROOT / "configs" / "sokoban_tiny.yaml"),
        "trainer.default_root_dir": str(tmp_path / "runs"),
        "trainer.max_epochs": 3,
        "data.demos": 32,
        "data.episodes_per_epoch": 8,
        "data.val_episodes": 4,
    }
    run = Run(["fit", *flags(options)])
    phases = [run.episodes(f"train-{epoch:04d}")[0]["phase"] for epoch in range(3)]
    assert phases == ["sft", "critic_warmup", "rl"]
