"""No held-out task is trained on, by any route, and the run says how many it left out."""

import json
import random
import unicodedata
from functools import partial

import pytest

import envs
from recipe.cli import main
from tests.support.programs import ask, user
from tests.support.runs import small_run_args
from tests.support.scripted import episodes, jsonl, scripted
from tests.support.tools import nothing

pytestmark = [pytest.mark.usefixtures("task_cache"), pytest.mark.filterwarnings("ignore")]
QUESTIONS = [f"Où est la Straße {n}?" for n in range(40)]


@pytest.fixture
def fit(tiny_model, tmp_path):
    """What training was shown first in each episode, what validation was, and the warnings."""

    def fit(env, **options):
        options = {
            "data.episodes_per_epoch": 40,
            "data.val_episodes": 10,
            "data.minibatch_size": 40,
        } | options
        with pytest.warns(UserWarning) as warned:
            run = scripted("fit", tiny_model, tmp_path, env, **options)
        trained, validated = (
            [one["turns"][0]["observation"] for one in episodes(run, name)]
            for name in ("train-0000", "val-0000")
        )
        return trained, set(validated), "\n".join(str(one.message) for one in warned)

    return fit


def tasks(folder, reward=nothing, **splits):
    files = {
        split: jsonl(folder / f"{split}-{random.getrandbits(32)}.jsonl", ({"prompt": one} for one in prompts))
        for split, prompts in splits.items()
    }
    return partial(envs.Tasks, reward=reward, **files)


def demos(folder, prompts):
    rows = ({"messages": [*user(text), {"role": "assistant", "content": "a"}]} for text in prompts)
    return {"data.demos": jsonl(folder / "demos.jsonl", rows), "phases.sft_epochs": 1}


def held_out_prompts(env):
    opened = (env.reset(seed=n, options={"split": split})[0] for split in ("val", "test") for n in range(40))
    return set(map(str, opened))


def test_demonstrations_made_from_the_one_task_file_lose_its_held_out_tasks(fit, tmp_path):
    env = tasks(tmp_path, train=QUESTIONS)
    held_out = held_out_prompts(env())
    trained, validated, warned = fit(env, **demos(tmp_path, [text.upper() for text in QUESTIONS]))
    assert trained == [text.upper() for text in QUESTIONS if text not in held_out] and validated < held_out
    assert f"{len(held_out)} of 40 demonstrations hold held-out tasks, and are not trained on" in warned


def test_a_demonstration_is_known_inside_other_words_but_a_longer_training_task_stays(fit, tmp_path):
    env = tasks(tmp_path, train=["Sort the list 3 1 2 5", "b", "c"], val=["Sort the list 3 1 2", "yes"])
    kept = ["Sort the list 3 1 2 5", "Sort the list 3 1 25", "Say yes"]
    assert fit(env, **demos(tmp_path, ["Question: sort the list 3 1 2. Be brief.", "Yes", *kept]))[0] == kept
    with pytest.raises(envs.UserError, match="Every demonstration"):
        fit(env, **demos(tmp_path, ["yes"]))


def test_a_short_or_escaped_question_is_known_and_an_answer_is_no_question(fit, tmp_path):
    env = tasks(tmp_path, train=["b", "c"], val=["44 * 51", "Où est le café?", "a"])
    kept = ["Work out 144 * 51 please", "b"]  # each is answered with "a"
    held_out = ["Work out 44 * 51 please", json.dumps({"question": "Où est le café?"})]
    assert fit(env, **demos(tmp_path, held_out + kept))[0] == kept


def counts_of(env):
    index = envs.base.traits_of(env).rows
    env.close()
    return {split: [index.task(split, n)[1] for n in range(count)] for split, count in index.counts.items()}


def test_rows_that_the_model_sees_differently_all_stay(tmp_path):
    grid = [(f"Translate into language {n}", text) for n in range(10) for text in QUESTIONS]
    prompts = [[{"role": "system", "content": system}, *user(text)] for system, text in grid]
    file = jsonl(tmp_path / "t.jsonl", ({"instruction": one, "input": two} for one, two in grid))
    for env in (tasks(tmp_path, train=prompts)(), envs.Program(asking, file)):
        found = counts_of(env)
        assert sum(map(len, found.values())) == 400 and len(found["train"]) > 300


def test_a_programs_task_with_many_solutions_stays_in_one_split(tmp_path):
    rows = ({"task": text, "solution": f"{text} {n} " * 9} for text in QUESTIONS for n in range(10))
    found = counts_of(envs.Program(asking, jsonl(tmp_path / "t.jsonl", rows)))
    asked = [{row["task"] for row in own} for own in found.values()]
    assert sum(map(len, asked)) == 40 and len(found["train"]) > 250


@pytest.mark.parametrize(
    "respell",
    [
        user,
        lambda text: [{"role": "system", "content": "Be brief."}, *user([{"type": "text", "text": text}])],
        partial(unicodedata.normalize, "NFD"),
        str.upper,
        lambda text: text.replace(" ", "\u00a0 ").replace("?", "\u200b？"),
    ],
    ids=["list", "system", "nfd", "case", "spaces"],
)
def test_a_question_is_held_out_however_a_file_spells_it(tmp_path, respell):
    env = tasks(tmp_path, train=QUESTIONS, val=list(map(respell, QUESTIONS[:10])))()
    assert {str(env.reset(seed=seed)[0]) for seed in range(40)} == set(QUESTIONS[10:])
    assert envs.base.traits_of(env).notices[0].startswith("10 training tasks are held-out tasks too")


def asking(task, url):
    return len(ask(url, user(f"Answer: {task.get('text') or (task['a'], task['b'])}")).choices)


@pytest.mark.parametrize(
    "row", [lambda n: {"text": QUESTIONS[n], "answer": "4"}, lambda n: {"a": n % 5, "b": n // 5}], ids="ab"
)
def test_a_programs_rows_that_differ_only_in_an_id_are_one_task(tmp_path, row):
    rows = ({"id": f"a rather long identifier, number {n}", **row(n // 2)} for n in range(80))
    env = envs.Program(asking, jsonl(tmp_path / "t.jsonl", rows))
    index = envs.base.traits_of(env).rows
    env.close()
    found = {
        split: {json.dumps(index.task(split, n)[1] | {"id": 0}) for n in range(80)} for split in index.counts
    }
    held_out = found["val"] | found["test"]
    assert not found["train"] & held_out and len(found["train"] | held_out) == 40
    assert "training tasks are held-out tasks too" in index.notices[0] and "split_by" in index.notices[0]


def test_the_held_out_tasks_of_a_file_are_those_that_the_first_release_chose(tmp_path):
    """Or a stored run would be tested on tasks that it has trained on."""
    env = tasks(tmp_path, train=QUESTIONS)()
    assert sorted(QUESTIONS.index(text) for text in held_out_prompts(env)) == [
        7,
        10,
        12,
        13,
        18,
        23,
        25,
        28,
        34,
    ]


@pytest.mark.parametrize("as_member", [False, True])
def test_training_rows_that_data_val_env_has_too_are_not_played(fit, tmp_path, as_member):
    env = tasks(tmp_path, train=QUESTIONS[:20], val=["c"])
    other = tasks(tmp_path, train=["a"], val=[user(text) for text in (*QUESTIONS[:9], "b")])
    trained, validated, warned = fit(
        partial(envs.Mixture, {"a": env}) if as_member else env, **{"data.val_env": other}
    )
    assert set(trained) == set(QUESTIONS[9:20]) and len(trained) == 40 and len(validated) == 10
    assert "9 training tasks of" in warned


class Quiz:
    """It ignores the split. `names` says whether `info["task"]` names the content or the seed."""

    def __init__(self, first=0, count=40, names="content", shows=True):
        self.numbers, self.names, self.shows = range(first, first + count), names, shows

    def reset(self, seed=None, options=None):
        self.number = random.Random(seed).choice(self.numbers)
        task = self.number if self.names == "content" else seed
        return f"What follows {self.number}?" if self.shows else "Guess.", {"task": task}

    def step(self, action):
        return "", 0.0, True, False, {"success": False}

    def expert(self):
        return "a"


@pytest.mark.parametrize(
    ("names", "more"),
    [
        ("content", {"data.group_size": 2}),
        ("seed", {"data.val_env": partial(Quiz, 30, 12, "seed")}),
        ("seed", {"phases.sft_epochs": 1, "data.demos": 40}),
    ],
)
def test_an_environment_whose_seeds_give_held_out_tasks_trains_on_others(fit, names, more):
    trained, validated, warned = fit(partial(Quiz, names=names), **more)
    assert len(trained) == 40 and len(set(trained)) > 5 and not validated & set(trained)
    assert "training tasks were held-out tasks too" in warned
    assert "data.group_size" not in more or trained[::2] == trained[1::2]


class Hangman(Quiz):
    def reset(self, seed=None, options=None):
        length = round(random.Random(seed).gauss(7, 2))
        return "_" * max(1, length), {"task": f"word {seed}"}


def test_a_few_openings_that_stand_for_many_tasks_bar_none(fit):
    trained, validated, warned = fit(Hangman)
    assert sum(opening in validated for opening in trained) > 20 and "took their place" not in warned


@pytest.mark.guard
def test_tasks_that_open_alike_are_told_apart_by_their_names_and_the_test_split_counts(tiny_model, tmp_path):
    env, options = partial(Quiz, shows=False), {"data.val_episodes": 10, "data.episodes_per_epoch": 40}
    run, test = (scripted(command, tiny_model, tmp_path, env, **options) for command in ("fit", "test"))
    trained = {one["task"] for one in episodes(run, "train-0000")}
    assert not trained & {one["task"] for one in episodes(run, "val-0000") + episodes(test, "test")}


def test_a_file_of_demonstrations_loses_the_held_out_boards_of_a_game(fit, tmp_path):
    game = envs.Sokoban()
    boards = [game.reset(seed=3, options={"split": split})[0] for split in ("train", "val")]
    assert fit(envs.Sokoban, **demos(tmp_path, boards), **{"data.max_turns": 1})[0] == boards[:1]


def test_saved_demonstrations_hold_no_held_out_task(tiny_model, tmp_path):
    options = {"data.env": f"{__name__}.Quiz", "data.env_workers": 0, "data.val_episodes": 10}
    options |= {"player": "expert", "episodes": 20, "save": str(tmp_path / "d.jsonl")}
    main(small_run_args(tiny_model, tmp_path, options, "play"))
    saved = {json.loads(line)["task"] for line in (tmp_path / "d.jsonl").read_text().splitlines()}
    assert len(saved) > 5 and not saved & {str(Quiz().reset(seed)[1]["task"]) for seed in range(10)}


@pytest.mark.guard
def test_where_no_task_would_be_left_the_run_says_so(fit, tmp_path):
    assert "nothing is held out" in fit(partial(Quiz, count=5))[2]
    for env in (partial(Quiz, count=5), tasks(tmp_path, train=[f"What follows {n}?" for n in range(5)])):
        with pytest.raises(envs.UserError, match="every training task"):
            fit(env, **{"data.val_env": partial(Quiz, count=5)})
