"""The commands, on a file of tasks with tools and on logs alone."""

import json
import re

import pytest
from transformers import AutoTokenizer

from recipe.analysis.pairing import paired
from recipe.cli import main
from tests.recipe.test_cli import refusal
from tests.support.runs import SMALL_RUN, Run, flags, small_run, small_run_args

pytestmark = pytest.mark.usefixtures("task_cache")
CALL = {"name": "lookup", "arguments": {"name": "pear"}}


def demonstration(prompt, answer="4"):
    calling = {"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]}
    said = [{"role": "tool", "content": "4"}, {"role": "assistant", "content": answer}]
    return {"messages": [{"role": "user", "content": prompt}, calling, *said]}


def write(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


def on_tasks(folder, **more):
    files = {
        split: write(
            folder / f"{split}.jsonl", ({"prompt": f"pear {first + n}", "answer": 4} for n in range(20))
        )
        for split, first in (("train", 10), ("val", 30), ("test", 50))
    }
    arguments = {
        **files,
        "tools": ["tests.support.tools.lookup"],
        "reward": "tests.support.tools.score",
        **more,
    }
    return {
        "data.env": {"class_path": "envs.Tasks", "init_args": arguments},
        "data.demos": write(folder / "demos.jsonl", (demonstration(f"pear {n}") for n in range(10, 30))),
        "data.env_workers": 0,
        "data.max_reply_tokens": 80,
        "data.max_context_tokens": 1000,
        "data.max_turns": 2,
    }


@pytest.mark.guard
def test_a_model_learns_to_call_and_every_command_shows_its_calls(tiny_model, tmp_path, capsys):
    options = on_tasks(tmp_path) | {
        "phases.sft_epochs": 8,
        "trainer.max_epochs": 10,
        "data.val_temperature": 0,
    }
    options |= {
        "data.sft_minibatch_size": 1,
        "model.lora_targets": ["all-linear", "lm_head"],
        "model.lr": 1e-5,
    }
    options |= {"model.lora_rank": 32, "model.sft_lr": 3e-3, "trainer.check_val_every_n_epoch": 10}
    run = small_run(tiny_model, tmp_path / "runs", options | {"data.save_token_ids": True})
    assert run.metric("val/success") == {-1: 0, 7: 1, 9: 1} and run.metric("val/tool_calls")[9] == 1
    turns = run.episodes("val-0009")[0]["turns"]
    assert turns[0]["tool_calls"] == [CALL] and turns[1]["observation"] == "4"
    assert 'lookup(name=\\"pear\\")' in (run.path / "report.html").read_text()

    capsys.readouterr()
    main(["play", f"--ckpt_path={run.path}", f"--save={tmp_path / 'own.jsonl'}", "--data.temperature=0.01"])
    assert re.search(r'(?s)\ncall +lookup\(name="pear"\)\n.*\nresult +4\nmodel +4\n', capsys.readouterr().out)
    saved = json.loads((tmp_path / "own.jsonl").read_text())
    assert [one["role"] for one in saved["messages"]] == ["user", "assistant", "tool", "assistant"]

    main(["export", str(run.path), f"--out={tmp_path / 'merged'}", "--merge=true"])
    tools = json.loads((tmp_path / "merged" / "prompt_format.json").read_text())["tools"]
    assert tools == saved["tools"] and "`lookup`" in (tmp_path / "merged" / "README.md").read_text()
    for folder in (tmp_path / "merged", run.path / "adapter"):
        messages = demonstration(turns[0]["observation"])["messages"][:-1]
        ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(
            messages, tools, add_generation_prompt=True
        )
        assert ids["input_ids"] == turns[1]["context_ids"]

    sft = run.path / "checkpoints" / "sft.ckpt"
    main(["compare", str(sft), str(run.path), "--episodes=3", f"--out={tmp_path / 'f.json'}"])
    result = json.loads((tmp_path / "f.json").read_text())
    reach = 1.96**2 / (3 + 1.96**2)  # Tango's interval, where no pair differs
    expected = {"a": 1, "b": 1, "difference": 0, "low": -reach, "high": reach}
    assert result["tasks"] == 3 and result["success"] == pytest.approx(expected, abs=1e-4)


def test_the_paired_interval_is_scipys_and_a_failure_counts_in_it():
    from scipy.stats import ttest_rel

    first, second = [0, 1, 0, 0.5, 1, 0, 0], [1, 1, 0.25, 0.5, 0, 1, 1]
    rows = [
        [
            {"task": n, "group": n, "end": "terminated", "return": r, "success": r == 1}
            for n, r in enumerate(side)
        ]
        for side in (first, second)
    ]
    rows[0][-1] |= {"end": "error", "return": 9, "task": "val-6"}  # as the first release could write it
    result = paired(*rows)
    assert (result["tasks"], result["errors"]) == (7, 1)
    assert result["success"]["difference"] == pytest.approx(2 / 7)
    expected = ttest_rel(second, first).confidence_interval()
    assert (result["return"]["low"], result["return"]["high"]) == pytest.approx(tuple(expected))
    with pytest.raises(ValueError, match="different tasks"):
        paired(rows[0], rows[1][::-1])


def test_check_shows_calls_and_warns_of_leaks_empty_targets_and_a_flat_reward(tiny_model, tmp_path, capsys):
    options = on_tasks(tmp_path)
    main(small_run_args(tiny_model, tmp_path, options, "check"))
    out = capsys.readouterr().out
    assert "warning" not in out and "Tool lookup(name, count)" in out and "with 20 calls" in out
    assert re.search(r"(?s)⟦<tool_call>.*</tool_call><\|im_end\|>⟧[^⟦]*<tool_response>\n4\n[^⟦]*⟦4<", out)
    options = on_tasks(tmp_path, reward="tests.support.tools.nothing")
    greeted = {"messages": [{"role": "assistant", "content": "Hi"}, *demonstration(" pear  55")["messages"]]}
    write(tmp_path / "demos.jsonl", [demonstration("pear 10", ""), greeted])
    main(small_run_args(tiny_model, tmp_path, options, "check"))
    warned = "".join(re.findall("warning .*\n", capsys.readouterr().out))
    assert re.search("(?s)never varies.*hold held-out tasks.*jsonl:2.*have an empty reply.*jsonl:1", warned)


@pytest.mark.guard
def test_sft_alone_needs_no_environment_and_its_export_keeps_the_form_of_calls(tiny_model, tmp_path, capsys):
    options = {name: value for name, value in SMALL_RUN.items() if name.startswith(("model.", "trainer."))}
    options |= {
        "model.base_model": tiny_model,
        "trainer.default_root_dir": str(tmp_path),
        "phases.sft_epochs": 2,
    }
    args = flags(options | {"data.demos": write(tmp_path / "d.jsonl", [demonstration("a")])})
    assert "data.env is required" in refusal(capsys, ["fit", *args])
    main(["check", *args, "--trainer.max_epochs=2"])
    run = Run(["fit", *args, "--trainer.max_epochs=2"])
    assert run.metric("sft/loss")[1] < run.metric("sft/loss")[0]
    main(["export", str(run.path), f"--out={tmp_path / 'out'}"])
    text = AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(
        demonstration("a")["messages"], tokenize=False
    )
    assert json.dumps(CALL) in text
    assert "Set data.env" in refusal(capsys, ["test", f"--ckpt_path={run.path}"])
