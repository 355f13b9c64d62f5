import copy
import pickle
import subprocess
import sys

import pytest

from envs import UserError, WebShop

HEAD = "Instruction: [SEP] Find me a mug [SEP] Back to Search [SEP] "


def start(shop, goal, *arguments, **named):
    env = WebShop(str(shop), *arguments, **named)
    env.reset(options={"goal": goal})
    return env


def pages(env, *actions):
    return [env.step(action)[0] for action in actions]


def buy(env, asin, *values):
    pages(env, "search[mug rug]", f"click[{asin}]", *(f"click[{value}]" for value in values))
    _, reward, terminated, truncated, info = env.step("click[buy now]")
    assert (terminated, truncated, info["success"]) == (True, False, reward == 1)
    return reward


def test_official_pages(shop, mug_goal):
    env = start(shop, mug_goal)
    results, item, chosen, invalid, features = pages(
        env, "search[mugs]", "click[A1]", "click[black | white]", "click[next >]", "click[Features]"
    )
    assert results == HEAD + (
        "Page 1 (Total results: 2)|Next >|A1|Enamel Camping Mug|$12.5|A2|Glass Mug|$30.0 to $1040.5"
    ).replace("|", " [SEP] ")
    assert item == chosen == invalid
    assert item == HEAD + (
        "< Prev;color;red;black | white;228blue;red;size;small;large;Enamel Camping Mug;Price: $12.5;"
        "Rating: N.A.;Description;Features;Reviews;Buy Now"
    ).replace(";", " [SEP] ")
    assert features == HEAD + "< Prev [SEP] Dishwasher safe [SEP] Holds soup"
    assert '[SEP] {"color": "black | white"} [SEP]' in pages(env, "click[< prev]", "click[buy now]")[1]


def test_compact_pages(shop, mug_goal):
    env = WebShop(str(shop), "compact", results_per_page=1, title_words=2)
    assert env.reset(options={"goal": mug_goal})[0] == "Find me a mug"
    script = {
        "search[zebra]": "No results.",
        "search[mugs]": "[1] enamel camping $13\n[next]",
        "click[next]": "[2] glass mug $30-1041\n[back]",
        "click[a1]": "Invalid action.",
        "click[< prev]": "[1] enamel camping $13\n[next]",
        "click[1]": "color: [red][black | white][228blue]\nsize: [small][large]\n[buy now][details][back]",
        "click[red]": "Chose color.",
        "click[details]": "enamel camping mug\ndishwasher safe holds soup a sturdy mug.\n[back]",
        "click[back to search]": "Search again.",
    }
    assert pages(env, *script) == list(script.values())


def test_compact_reaches_every_value_of_a_long_group(shop, mug_goal):
    env = start(shop, mug_goal, "compact", values_per_option=40)
    shown = pages(env, "search[rug]", "click[1]", *["click[more pattern]"] * 3)[1:]
    assert [page.count("[no. ") for page in shown] == [40, 40, 20, 0]
    assert all(f"[no. {n}]" in "".join(shown) for n in range(100))
    assert pages(env, "click[back]", "click[1]", "click[no. 99]")[2] == "Chose pattern."


def test_compact_gives_awkward_values_their_own_labels(shop, mug_goal):
    env = start(shop, mug_goal, "compact")
    item = pages(env, "search[poster]", "click[1]")[1]
    assert item.startswith("front: [back (front)][(a)][plain]\nrear: [plain (rear)]\n")
    assert pages(env, "click[(a)]", "click[plain]", "click[plain (rear)]") == [
        "Chose front.",
        "Chose front.",
        "Chose rear.",
    ]


def test_pages_do_not_depend_on_the_hidden_goal(shop, mug_goal, layout):
    other = mug_goal | {"asin": "A3", "goal_options": {"pattern": "no. 77"}, "price_upper": 500}
    script = ["search[rug mug]", "click[a3]", "click[no. 77]", "click[description]"]
    assert pages(start(shop, mug_goal, layout), *script) == pages(start(shop, other, layout), *script)


@pytest.mark.parametrize(
    ("purchase", "reward"),
    [
        (["A1", "red", "large"], 1.0),
        (["A1", "red", "large", "small"], 0.75),
        (["A1"], 0.5),
        (["A1", "red", "< prev", "A1"], 0.5),
        (["A1", "red", "features", "< prev"], 0.75),
        (["A3"], 0.0),
    ],
)
def test_rewards(shop, mug_goal, layout, purchase, reward):
    assert buy(start(shop, mug_goal, layout), *purchase) == reward


def test_given_prices_last_for_one_episode(shop, mug_goal):
    env = WebShop(str(shop))
    env.reset(options={"goal": mug_goal, "prices": {"A2": 20.0}})
    assert buy(env, "A2") == 0.25
    env.reset(options={"goal": mug_goal})
    assert buy(env, "A2") == 0.0


def test_fix_color_matching_makes_a_compound_colour_reachable(shop, mug_goal):
    goal = mug_goal | {"goal_options": {"color": "228blue"}}
    assert buy(start(shop, goal), "A1", "228blue") == 2 / 3
    assert buy(start(shop, goal, fix_color_matching=True), "A1", "228blue") == 1


def test_a_purchase_pays_once(shop, mug_goal, layout):
    env = start(shop, mug_goal, layout)
    assert buy(env, "A1") > 0
    assert [env.step(action)[1:3] for action in ("click[buy now]", "search[mug]")] == [(0.0, True)] * 2


@pytest.mark.parametrize(
    "filler", ["\0", "\ud800", "y" * 10**6, "ab " * 10**6, "[" * 10**6, "a." * 10**6], ids=range(6)
)
def test_step_takes_any_string(layout, filler):
    env = WebShop(layout=layout)
    env.reset(seed=0)
    for action in (filler, f"search[{filler}]", f"click[{filler}]"):
        observation, reward, terminated, _, _ = env.step(action)
        assert (reward, terminated) == (0.0, False)
        assert 0 < len(observation.encode()) < 2000


def test_listed_actions_are_valid(shop, mug_goal):
    env = start(shop, mug_goal, "compact")
    for action in ("", "search[mug rug poster]", "click[a4]", "click[details]"):
        actions = env.step(action)[4]["actions"]
        assert actions
        assert all(copy.deepcopy(env).step(listed)[0] != "Invalid action." for listed in actions)


def test_a_pickled_environment_carries_on_without_carrying_the_catalogue(layout, finish):
    env = WebShop(layout=layout)
    env.reset(seed=5)
    env.step(env.expert())
    pickled = pickle.dumps(env)
    assert len(pickled) < 20_000
    assert finish(pickle.loads(pickled)) == finish(env)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"goal": {"asin": "A1"}}, "lacks the field 'instruction_text'"),
        ({"goal": {"asin": "Z9"}}, "no product Z9"),
        ({"goal": "a mug"}, "malformed"),
        ({"prices": {"A1": "cheap"}}, "asins to numbers"),
        ({"split": "dev"}, "Unknown split"),
    ],
)
def test_bad_reset_options(shop, mug_goal, change, message):
    with pytest.raises(UserError, match=message):
        WebShop(str(shop)).reset(options={"goal": mug_goal} | change)


def test_importing_webshop_loads_no_heavy_library():
    code = "import sys, envs.webshop; print({'torch', 'nltk', 'pooch', 'rapidfuzz'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_state_tells_apart_choices_that_a_page_does_not_show():
    env = WebShop(layout="compact")
    for seed in range(20):
        states, done = [env.reset(seed=seed)[1]["state"]], False
        while not done:
            assert env.step("no such action")[4]["state"] == states[-1]
            *_, done, _, info = env.step(action := env.expert())
            assert action.startswith("click[back") or info["state"] != states[-1]
            states.append(info["state"])
