"""`export`, against plain transformers and the lines that the docs show."""

import hashlib
import json
import re
import shlex
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

import recipe
from modules import Agent
from modules.model.backbone import POLICY
from modules.model.licence import carry_licence
from recipe.cli import main
from recipe.runs.card import History
from recipe.runs.export import _spell_rope_as_before
from tests.recipe.test_cli import refusal
from tests.support import plain
from tests.support.envs import Doors
from tests.support.models import save_tiny_model
from tests.support.runs import ROOT, Run, flags, mixture, small_run

TOKENS = list(range(30, 60))
OPTIONS = {
    "model.quantization": "nf4",
    "data.demos": 96,
    "data.env.demonstrated_accuracy": 1,
    "data.val_temperature": 0,
    "data.history_turns": 1,
    "data.system_prompt": "choose ``` the door",
}


def digest(folder):
    return hashlib.sha256((Path(folder) / "model.safetensors").read_bytes()).digest()


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    before = digest(tiny_model)
    run = small_run(tiny_model, tmp_path_factory.mktemp("runs"), OPTIONS)
    assert digest(tiny_model) == before
    return run


def distance(model, run):
    with torch.no_grad():
        return (model(torch.tensor([TOKENS])).logits[0] - plain.logits(run.agent, POLICY, TOKENS)).abs().max()


@pytest.mark.parametrize("rope", [{"rope_type": "default"}, {"rope_type": "linear", "factor": 2.0}])
def test_ropes_settings_are_also_where_older_readers_look_and_load_as_before(tmp_path, rope):
    rope = rope | {"rope_theta": 123.0}
    AutoConfig.for_model("llama", rope_parameters=dict(rope)).save_pretrained(tmp_path)
    _spell_rope_as_before(tmp_path / "config.json")
    assert json.loads((tmp_path / "config.json").read_text())["rope_theta"] == 123
    assert AutoConfig.from_pretrained(tmp_path).rope_parameters == rope


def test_training_leaves_the_base_bit_identical(run, tiny_model):
    fresh = Agent(tiny_model, lora_rank=4, dequantized_gib=0)
    fresh.load_weights(torch.device("cpu"))
    trained, untouched = (
        {name: weight for name, weight in agent.backbone.state_dict().items() if "lora_" not in name}
        for agent in (run.agent, fresh)
    )
    assert any(weight.dtype == torch.uint8 for weight in trained.values())
    torch.testing.assert_close(trained, untouched, atol=0, rtol=0)


def test_a_merged_model_gives_the_adapters_logits(run, tiny_model, tmp_path):
    main(["export", str(run.path), "--out", str(tmp_path / "merged"), "--merge=true"])
    assert not list((tmp_path / "merged").glob("adapter*"))
    assert distance(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), run) < 1e-4
    naive = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), run.path / "adapter")
    assert distance(naive.merge_and_unload(), run) > 0.1


@pytest.mark.parametrize("quantization", ["nf4", "none"])
def test_transposed_layers_merge_too_from_a_run_with_no_checkpoint(tmp_path, quantization):
    model = save_tiny_model(tmp_path / "gpt2", "gpt2")
    options = {
        "model.quantization": quantization,
        "trainer.max_epochs": 1,
        "trainer.enable_checkpointing": False,
    }
    run = small_run(model, tmp_path / "runs", options)
    main(["export", str(run.path), f"--out={tmp_path / 'merged'}", "--merge=true"])
    assert distance(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), run) < 1e-4


@pytest.mark.parametrize("merge", [False, True])
def test_the_lines_in_the_docs_play_as_the_trainer_did(run, tmp_path, monkeypatch, merge):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "bitsandbytes.nn.modules.has_avx512bf16", lambda: False
    )  # it would switch to bfloat16
    main(["export", str(run.path), "--out=agent", f"--merge={merge}"])
    merged, adapter, loop, _ = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "reference" / "export.md").read_text(), re.S
    )
    env = Doors()
    exec((merged if merge else adapter) + loop, {"env": env})
    assert env.actions == [turn["action"] for turn in run.episodes("val-0003")[0]["turns"]]
    assert len(set(env.actions)) > 1


def test_the_card_holds_the_prompt_format(run, tiny_model, tmp_path):
    recipe.export(run.checkpoint, tmp_path, **{"data.chat_template_kwargs": {"enable_thinking": False}})
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.base_model, card.data.library_name) == (tiny_model, "peft")
    prompt = "<|im_start|>system\nchoose ``` the door<|im_end|><|im_start|>user\nOBSERVATION<|im_end|>"
    assert f"````\n{prompt}" in card.text and "NF4" in card.text
    assert 'Give the template `{"enable_thinking": false}`.\nKeep only' in card.text
    assert json.loads((tmp_path / "prompt_format.json").read_text())["history_turns"] == 1


def card_of(source, folder, **options):
    recipe.export(source, folder, **options)
    return ModelCard.load(folder / "README.md")


def test_the_card_has_the_phases_scores_and_settings_of_the_checkpoint_that_is_exported(run, tmp_path):
    for name, epoch, tags in (("sft", 0, ["sft"]), ("last", 3, ["sft", "reinforcement-learning"])):
        card = card_of(run.path / "checkpoints" / f"{name}.ckpt", tmp_path / name)
        episodes = run.episodes(f"val-{epoch:04d}")
        earned, won = (fmean(one[key] for one in episodes) for key in ("return", "success"))
        [own] = [line.split(" | ") for line in card.text.splitlines() if "this model**" in line]
        assert (own[2], own[4], card.data.tags) == (f"{earned:.3f}", f"{won:.1%}", ["agent", *tags])
        assert ("advantages.estimator" in card.text) == ("after epoch 3" in card.text) == (name == "last")
        assert "| `model.lora_rank` | 4 |" in card.text and "| before training |" in card.text


def test_a_run_with_only_a_judge_shows_its_win_rate_and_no_return():
    unpaid = {"val/return": 0.0, "val/success": 0.0, "val/judge_only": 1, "val/tasks_played": 8}
    rows = [unpaid | {"epoch": -1}, unpaid | {"epoch": 2, "val/win_rate": 0.75}]
    header, _, _, own = History({"rl": 3}, rows, rows[-1], is_best=False).scores()
    assert header[:3] == ["Validation", "Tasks", "Win rate"] and own[1:3] == ["8", "75.0%"]


def test_sft_alone_is_no_rl_and_its_modelfile_has_the_demonstrations_prompt(tiny_model, tmp_path, capsys):
    said = [("system", 'Say "left"'), ("user", "door"), ("assistant", "left")]
    (demos := tmp_path / "d.jsonl").write_text(
        json.dumps({"messages": [{"role": role, "content": text} for role, text in said]})
    )
    options = {"model.base_model": tiny_model, "model.quantization": "none", "data.demos": str(demos)}
    options |= {"trainer.max_epochs": 1, "data.max_context_tokens": 300, "data.max_reply_tokens": 7}
    run = Run(["fit", *flags(options), f"--trainer.default_root_dir={tmp_path}"])
    card = card_of(run.path, out := tmp_path / "my agent", merge=True)
    assert card.data.tags == ["agent", "sft"] and "were not validated" in card.text
    lines = set((out / "Modelfile").read_text().splitlines())
    assert {'SYSTEM """Say "left""""', "PARAMETER num_ctx 300", "PARAMETER num_predict 7"} <= lines
    converting, uploading = map(shlex.split, capsys.readouterr().out.splitlines()[-2:])
    assert converting[2] == uploading[3] == str(out) and "convert_hf_to_gguf.py" in card.text


RESEARCH = {"license": "other", "license_name": "doors-research", "license_link": "LICENSE"}


def licence_in(folder):
    card = ModelCard.load(folder / "README.md")
    return {name: value for name, value in card.data.to_dict().items() if "license" in name}, card.text


def with_licence(model, folder):
    shutil.copytree(model, folder)
    header = "".join(f"{name}: {value}\n" for name, value in RESEARCH.items())
    (folder / "README.md").write_text(f"---\n{header}---\n# Doors\n", encoding="utf-8-sig", newline="\r\n")
    (folder / "LICENSE").write_text("For research only.")
    (folder / "Notice.txt").write_text("Built on Doors.")
    return folder


@pytest.mark.parametrize("merge", [False, True])
def test_an_export_carries_its_bases_licence(run, tiny_model, tmp_path, merge):
    base, out = with_licence(tiny_model, tmp_path / "base"), tmp_path / "agent"
    recipe.export(run.path, out, merge=merge, **{"model.base_model": str(base)})
    stated, text = licence_in(out)
    assert stated == RESEARCH and "[doors-research](LICENSE)" in text and "OBSERVATION" in text
    assert all((out / name).read_bytes() == (base / name).read_bytes() for name in ("LICENSE", "Notice.txt"))


def test_a_runs_own_adapter_carries_it_too(tiny_model, tmp_path):
    base = with_licence(tiny_model, tmp_path / "base")
    run = small_run(str(base), tmp_path / "runs", {"trainer.max_epochs": 1, "data.val_episodes": 0})
    assert licence_in(run.path / "adapter")[0] == RESEARCH and (run.path / "adapter" / "LICENSE").is_file()


def carried(base_model, folder):
    folder.mkdir()
    (folder / "README.md").write_text("---\nlibrary_name: peft\n---\n")
    carry_licence(str(base_model), folder)
    return licence_in(folder)


@pytest.mark.parametrize("card", [None, "# Doors\n", "---\nlicense:\nlanguage: en\n---\n"])
def test_no_licence_is_invented(tmp_path, card):
    if card:
        (tmp_path / "README.md").write_text(card)
    stated, text = carried(tmp_path, tmp_path / "agent")
    assert stated == {} and "states no licence" in text


def test_a_broken_card_is_not_taken_for_one_without_a_licence(tmp_path):
    (tmp_path / "README.md").write_text("---\nlicense: [mit\n---\n")
    with pytest.warns(UserWarning, match="not a valid model card"):
        stated, text = carried(tmp_path, tmp_path / "agent")
    assert stated == {} and "could not be read" in text


def test_offline_a_hub_models_licence_comes_from_the_cache_or_is_called_unknown(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--doors--tiny", "0" * 40
    snapshot = with_licence(tiny_model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert carried("doors/tiny", tmp_path / "cached")[0] == RESEARCH
    assert (tmp_path / "cached" / "LICENSE").is_file()
    (snapshot / "README.md").unlink()
    with pytest.warns(UserWarning, match="not in the cache"):
        stated, text = carried("doors/tiny", tmp_path / "uncached")
    assert stated == {} and "could not be read" in text


@pytest.mark.guard
def test_a_hub_models_card_is_fetched(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    AutoConfig.from_pretrained(hub_id := "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert carried(hub_id, tmp_path / "agent")[0] == {"license": "apache-2.0"}


@pytest.mark.guard
def test_a_mixture_exports_each_members_prompt(tiny_model, tmp_path):
    options = {
        **mixture(doors="envs.Doors", forks="envs.Forks"),
        "phases.sft_epochs": 0,
        "trainer.max_epochs": 1,
    }
    run = small_run(tiny_model, tmp_path, {**options, "data.val_episodes": 0})
    main(["export", str(run.path), f"--out={tmp_path / 'agent'}"])
    form = json.loads((tmp_path / "agent" / "prompt_format.json").read_text())
    assert form["system_prompts"] == {"doors": "choose the door", "forks": ""}


def test_it_overwrites_nothing_and_names_what_is_no_run(run, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert "exists" in refusal(capsys, ["export", str(run.path), f"--out={tmp_path}"])
    assert "neither a run" in refusal(capsys, ["export", str(tmp_path), f"--out={tmp_path / 'new'}"])
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
