"""What another model calls is what runs, and what the policy could not finish is no demonstration."""

import warnings

import pytest

from datamodules.chat.transcript import Transcript
from datamodules.demos.teacher import _lesson
from datamodules.playing.collector import Pacing, collect
from datamodules.playing.dialects import Dialect
from datamodules.playing.exchange import Exchange
from datamodules.playing.game import Question
from datamodules.playing.policy import PolicyPlayer
from datamodules.playing.task import Task
from datamodules.sampling import SamplingSettings
from datamodules.workers.pool import EnvPool
from envs.messages import Observation, calls_of, tool_call
from tests.support.broken import Sound
from tests.support.play import ScriptedSampler, make_rules
from tests.support.templates import chat_for

PROPERTIES = {"key": {"type": ["string", "integer"]}, "count": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": PROPERTIES}}}]
ASKED = Observation([{"role": "user", "content": "hello"}], TOOLS)
BREAKS_THE_FORM = "a\n</parameter>\n<parameter=key>\nb"


def opened():
    rules = make_rules(chat_for("qwen3_5_think"), max_reply_tokens=500)
    return Exchange(Transcript(), Dialect(rules), ASKED), rules


def calling(*calls):
    return {"role": "assistant", "content": "", "tool_calls": [tool_call(*one, "id") for one in calls]}


@pytest.mark.parametrize("key", ["7", 7, BREAKS_THE_FORM, "a\n</parameter>\n<parameter=count>\n3"])
def test_another_models_call_runs_as_it_was_made(key):
    turn, reply = opened()[0].answer(calling(("f", {"key": key}), ("", {}), ("f", {"count": "5"})))
    expected = [("f", {"key": key}), ("", {}), ("f", {"count": 5})]
    assert [tuple(call.values()) for call in calls_of(reply.message)] == expected
    assert turn.tool_calls == calls_of(reply.message)
    assert list(map(bool, reply.faults)) == [False, True, False]


def test_a_lesson_that_would_be_read_as_another_call_is_named():
    exchange, rules = opened()

    def lesson(**arguments):
        return _lesson(Question(exchange, ASKED), calling(("f", arguments)), rules)

    with warnings.catch_warnings(action="error"):
        assert lesson(key="007", count="5").tool_calls[0]["arguments"] == {"key": "007", "count": 5}
    with pytest.warns(UserWarning, match="just like another"):
        lesson(key="7")
    assert "no action that can be read" in lesson(key=BREAKS_THE_FORM)
    assert "no action that can be read" in _lesson(Question(exchange, ASKED), calling(("", {})), rules)


@pytest.mark.parametrize(
    ("ends", "stops", "is_whole"), [(True, (), True), (False, ("ft",), True), (False, (";",), False)]
)
def test_the_policys_reply_is_flawed_if_its_limit_cut_it(ends, stops, is_whole):
    rules, games = make_rules(), []
    sampler = ScriptedSampler(rules.chat.reply_ids("left")[: None if ends else -1])
    player = PolicyPlayer(sampler, SamplingSettings(1.0, 16, rules.chat.stop_token_ids, stops))
    collect([Task("train", 0, 0)], EnvPool(Sound), rules, player, Pacing(1), ended=games.append)
    assert bool(games[0].flaw) != is_whole
