"""DAgger: the policy plays, and imitates what a teacher replies in the states that it meets."""

import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules import Episode, RolloutCallback, Turn
from datamodules.demos.aggregate import Aggregate
from datamodules.episode import turns_of
from envs import Hosted
from envs.errors import UserError
from modules.model.backbone import POLICY
from recipe import api
from recipe.config.given import Given
from recipe.runs.answers import add_answer, read_answers
from tests.support import plain
from tests.support.envs import ADVICE
from tests.support.runs import Run, configured, flags, read_rows, small_run

# Epoch 0 is SFT, 1 and 2 are DAgger, and 3 is RL.
DAGGER = {
    "data.env": "tests.support.envs.Walk",
    "data.demos": 4,
    "data.episodes_per_epoch": 4,
    "data.minibatch_size": 2,
    "data.dagger_replays": 1,
    "data.val_episodes": 2,
    "phases.dagger_epochs": 2,
    "phases.critic_warmup_epochs": 0,
    "model.check_gradient": False,
    "trainer.num_sanity_val_steps": 0,
}


def weights(path, role="policy"):
    saved = torch.load(path, weights_only=True)["state_dict"]
    return torch.cat([one.flatten() for name, one in saved.items() if name.startswith(f"{role}.")])


def turns_in(run, *epochs):
    return [turn for epoch in epochs for row in run.episodes(f"train-{epoch:04d}") for turn in row["turns"]]


class Watch(RolloutCallback):
    """Works out each DAgger step's loss one row at a time, before the step."""

    def __init__(self):
        self.losses, self.taught = {}, {}

    def on_train_batch_start(self, trainer, agent, batch, batch_idx):
        if batch.rollout.phase == "dagger":
            turns = turns_of(batch.episodes)
            with torch.no_grad():
                losses = [-plain.logprobs(agent, POLICY, turn) for turn in turns]
            self.losses.setdefault(trainer.current_epoch, []).extend(losses)
            for turn in turns:
                prompt, reply = (
                    agent.tokenizer.decode(ids, True) for ids in (turn.context_ids, turn.reply_ids)
                )
                self.taught[prompt] = reply.strip()


@pytest.fixture(scope="module")
def unbroken(tiny_model, tmp_path_factory):
    watch = {"trainer.callbacks": [{"class_path": f"{__name__}.Watch"}]}
    return small_run(tiny_model, tmp_path_factory.mktemp("dagger"), DAGGER | watch)


def test_the_policy_plays_and_the_expert_labels_each_state_before_the_step(unbroken):
    phases = [unbroken.episodes(f"train-{epoch:04d}")[0]["phase"] for epoch in range(4)]
    assert phases == ["sft", "dagger", "dagger", "rl"]
    turns = turns_in(unbroken, 1, 2)
    assert all(turn["teacher_reply"] == ADVICE[turn["observation"]] for turn in turns)
    assert any(turn["observation"] == "door" for turn in turns) and all("logprob" in turn for turn in turns)
    assert not any("teacher_reply" in turn for turn in turns_in(unbroken, 0, 3))
    assert len({row["task"] for epoch in range(4) for row in unbroken.episodes(f"train-{epoch:04d}")}) == 16
    first = turns_in(unbroken, 1)
    agreed = sum(turn["action"] == turn["teacher_reply"] for turn in first) / len(first)
    assert unbroken.metric("dagger/agreement")[1] == pytest.approx(agreed)
    assert unbroken.metric("dagger/labels")[1] == len(first)


def test_the_loss_is_the_cross_entropy_of_the_teachers_replies(unbroken):
    watch = unbroken.callback(Watch)
    expected = {epoch: torch.cat(losses).mean().item() for epoch, losses in watch.losses.items()}
    assert unbroken.metric("dagger/loss") == pytest.approx(expected, abs=1e-4) and len(expected) == 2
    for prompt, reply in watch.taught.items():
        assert reply == ADVICE[max(ADVICE, key=prompt.rfind)]


def test_the_reference_is_frozen_after_dagger(unbroken):
    folder = unbroken.path / "checkpoints"
    taught = weights(folder / "dagger.ckpt")
    assert torch.equal(weights(folder / "last.ckpt", "reference"), taught)
    assert not torch.equal(weights(folder / "sft.ckpt"), taught)
    assert unbroken.metric("kl/reference") == pytest.approx({3: 0}, abs=1e-5)


class Crash(RolloutCallback):
    armed = False

    def on_train_batch_end(self, trainer, agent, outputs, batch, batch_idx):
        if Crash.armed and trainer.current_epoch == 2:
            Crash.armed = False
            raise UserError("the power went")


def crashed_and_resumed(tiny_model, root, options):
    Crash.armed, crash = True, {"trainer.callbacks": [{"class_path": f"{__name__}.Crash"}]}
    with pytest.raises(UserError, match="the power went"):
        small_run(tiny_model, root, options | crash)
    return Run(["fit", f"--ckpt_path={next(root.iterdir())}"])


@pytest.mark.guard
def test_a_run_that_stops_inside_dagger_resumes_exactly(unbroken, tiny_model, tmp_path):
    resumed = crashed_and_resumed(tiny_model, tmp_path, DAGGER)
    assert torch.equal(weights(resumed.checkpoint), weights(unbroken.checkpoint))
    assert turns_in(resumed, 2, 3) == turns_in(unbroken, 2, 3)
    with pytest.raises(UserError, match="has left imitation"):
        Run(
            [
                "fit",
                f"--ckpt_path={resumed.path}",
                *flags({"phases.dagger_epochs": 9, "trainer.max_epochs": 12}),
            ]
        )


IDS = st.lists(st.integers(0, 2), min_size=1, max_size=5)


@given(st.lists(st.lists(st.tuples(IDS, IDS), min_size=1, max_size=4), min_size=1, max_size=4))
def test_stored_lessons_come_back_whole(episodes):
    stored, loaded = Aggregate(), Aggregate()
    stored.episodes = [Episode("", 0, [Turn("", "", "", 0.0, *ids) for ids in turns]) for turns in episodes]
    loaded.load_state_dict(stored.state_dict())
    assert [[(t.context_ids, t.reply_ids) for t in one.turns] for one in loaded.episodes] == episodes


@pytest.mark.guard
def test_a_state_without_advice_is_not_imitated_and_an_expert_that_keeps_failing_stops_the_run(
    tiny_model, tmp_path
):
    options = DAGGER | {"phases.sft_epochs": 0, "trainer.max_epochs": 1, "data.env_workers": 2}
    run = small_run(tiny_model, tmp_path, options | {"data.env.expert_off_its_path": "is silent"})
    turns = turns_in(run, 0)
    assert all(("teacher_reply" in turn) == (turn["observation"] != "door") for turn in turns)
    assert run.metric("dagger/unlabelled")[0] == len(turns) - 4 > 0
    with pytest.raises(UserError, match=r"The teacher failed on 8 of 12 turns.*KeyError"):
        small_run(tiny_model, tmp_path, options | {"data.env.expert_off_its_path": "raises"})


def test_an_environment_with_no_expert_is_refused_before_anything_runs(tiny_model, tmp_path):
    with pytest.raises(UserError, match=r"Forks has no expert\(\) to teach DAgger"):
        small_run(tiny_model, tmp_path, DAGGER | {"data.env": "tests.support.envs.Forks"})
    assert not list(tmp_path.iterdir())


@pytest.fixture
def server():
    class Teacher(BaseHTTPRequestHandler):
        def do_POST(self):
            messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
            made.asked[json.dumps(messages)] += 1
            state = messages[-1]["content"]
            message = {"role": "assistant", "content": ADVICE[state]}
            choice = {"message": message, "finish_reason": "length" if state in made.cuts else "stop"}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

        def do_GET(self):
            self.send_error(404)

        def log_message(self, *args):
            pass

    made = ThreadingHTTPServer(("127.0.0.1", 0), Teacher)
    made.asked, made.cuts = Counter(), ()
    url = f"http://127.0.0.1:{made.server_port}/v1"
    made.options = DAGGER | {
        "data.teacher": "envs.Hosted",
        "data.teacher.url": url,
        "data.teacher.model": "m",
    }
    threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
    yield made
    made.shutdown()
    made.server_close()


@pytest.mark.guard
def test_a_hosted_teacher_is_asked_once_about_each_state_even_across_a_crash(
    unbroken, server, tiny_model, tmp_path
):
    run = crashed_and_resumed(tiny_model, tmp_path, server.options)
    assert set(server.asked.values()) == {1} and len(server.asked) < len(turns_in(run, 1, 2))
    # It says what the expert says, so it teaches the same.
    assert torch.equal(weights(run.checkpoint), weights(unbroken.checkpoint))
    assert len(read_answers(run.path / "answers.jsonl")) == len(server.asked)


def test_a_python_call_may_give_the_teacher_as_an_object(tiny_model):
    teacher = Hosted(url="http://127.0.0.1:1/v1", model="m")
    given = Given.of(DAGGER | {"model.base_model": tiny_model, "data.teacher": teacher})
    assert api.configure("fit", given).data.teacher is teacher


@pytest.mark.guard
def test_a_hosted_teachers_labels_are_bounded_and_a_cut_reply_is_none(server, tiny_model, tmp_path):
    server.cuts, options = ["world"], {"data.max_labels": 6, "trainer.max_epochs": 3, "phases.sft_epochs": 0}
    with pytest.warns(UserWarning, match="data.max_labels=6"):
        run = small_run(tiny_model, tmp_path, server.options | options | {"data.max_failure_rate": 1})
    assert server.asked.total() == 6
    assert all(row["dagger/labels"] and row["dagger/unlabelled"] for row in read_rows(run.path)[:2])
    assert {turn["observation"] for turn in turns_in(run, 0, 1) if "teacher_reply" in turn} == {
        "hello",
        "door",
    }


@pytest.mark.guard
def test_a_hosted_teacher_that_is_not_there_shows_before_sft(server, tiny_model, tmp_path):
    server.shutdown()
    server.server_close()
    with pytest.raises(UserError, match="Connection error"):
        small_run(tiny_model, tmp_path, server.options)
    assert not list(tmp_path.iterdir())


def test_an_answer_that_a_crash_cut_short_costs_no_other(tmp_path):
    file = tmp_path / "answers.jsonl"
    add_answer(file, "a", {"content": "one\u2028"})
    add_answer(file, "b", {"content": "two"})
    file.write_bytes(file.read_bytes()[:-5])
    add_answer(file, "c", {"content": "three"})
    assert read_answers(file) == {"a": {"content": "one\u2028"}, "c": {"content": "three"}}


@pytest.mark.parametrize(("given", "epochs"), [({}, 1), ({"phases": {"sft_epochs": 0}}, 0)])
def test_a_file_of_demonstrations_brings_sft_unless_an_option_says_none(tiny_model, given, epochs):
    options = {"model.base_model": tiny_model, "data.env": DAGGER["data.env"], "data.demos": "demos.jsonl"}
    config = configured(["fit", *flags(given | options)])
    assert config.phases.sft_epochs == config.stored["phases"]["sft_epochs"] == epochs


@pytest.mark.guard
def test_a_branch_finds_the_same_teachers_answers_and_asks_another_teacher_anew(server, tiny_model, tmp_path):
    run = small_run(tiny_model, tmp_path, server.options | {"data.max_labels": 6, "trainer.max_epochs": 3})
    branch = ["fit", f"--ckpt_path={run.path / 'checkpoints' / 'sft.ckpt'}"]
    assert torch.equal(weights(Run(branch).checkpoint), weights(run.checkpoint)) and server.asked.total() == 6
    other = Run([*branch, "--data.teacher.temperature=0.5"])
    assert server.asked.total() == 12 and other.metric("dagger/labels") == run.metric("dagger/labels")
