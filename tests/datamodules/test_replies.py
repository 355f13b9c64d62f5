import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules.chat.replies import ReplyFormat

TAGGED = ReplyFormat("tagged")
untagged_text = st.text(st.characters(exclude_characters="<"))


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("It is red. <action> click[red] </action>", "click[red]"),
        ("<action>first</action><action>second</action>", "first"),
        ("<think>try <action>this</action></think><action>that</action>", "that"),
        ("<think>never closed <action>this</action>", None),
        ("<action>cut short", None),
        ("<action> </action>", None),
        ("click[red]", None),
    ],
)
def test_the_action_in_a_tagged_reply(reply, action):
    assert TAGGED.parse(reply) == action


def test_a_plain_reply_is_the_action_without_its_thinking():
    assert ReplyFormat().parse("<think>\nwhy\n</think>\n\n go north\n") == "go north"


@given(reasoning=untagged_text, action=untagged_text.map(str.strip).filter(bool))
def test_a_wrapped_action_is_read_back(reasoning, action):
    assert TAGGED.parse(reasoning + TAGGED.wrap(action)) == action


@given(st.lists(st.sampled_from(["<action>", "</action>", "<think>", "</think>", "a", " "])).map("".join))
def test_any_jumble_of_tags_gives_a_part_of_the_reply_or_nothing(reply):
    action = TAGGED.parse(reply)
    assert action is None or (action in reply and "action>" not in action)
