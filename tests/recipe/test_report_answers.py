"""What a user asks of the report, in a browser. A page is slow to load, so the tests share each run's."""

import random
import re
from urllib.parse import parse_qs

import pytest

from recipe import report
from recipe.config.scrubbing import _references
from recipe.report.shown import shown
from tests.support.pages import MARKUP, Tab, browser, episode, listed, plotted, turn, written_run  # noqa: F401

pytestmark = pytest.mark.guard

KEY = "zq-known-to-the-config"
RULES = "You work in a shop, and you answer each question about a price with one number and nothing else."
HALL = "You wake in a hall with many doors."


def order(number, item, success, group=0, **more):
    """The prompt names b, whichever item the agent looks up."""
    prompt = f"{RULES}\nOrder {number}: what does b cost?"
    call = {"name": "price", "arguments": {"item": item}}
    calling = turn(prompt, f'{{"name": "price", "arguments": {{"item": "{item}"}}}}', tool_calls=[call])
    row = {"prompt": prompt, "answer": 4, "note": MARKUP, "login": {"api_key": "zq-in-the-row"}, "memo": KEY}
    metrics = {"tool_calls": 1, "tool_timeouts": 0, "correct": float(success), MARKUP: 0.25}
    turns = [calling, turn("4", "4" if success else "no idea", observation_role="tool")]
    return episode(f"{number:012x}", turns, group, success, row=row, metrics=metrics) | more


def walk(task, credit, **more):
    rooms = (
        f"####\n#P_#\n####\n{HALL}",
        *(f"Room {number}.\n" + "Bare walls.\n" * 4 for number in range(2, len(credit) + 1)),
    )
    turns = [turn(room, advantage=own) for room, own in zip(rooms, credit, strict=True)]
    return episode(task, turns, env="maze") | more


def validation(*wins, phase="rl"):
    """Four plays of each task, of which the last ones succeed."""
    return [
        order(100 + group, "b", play >= 4 - won, group, phase=phase)
        for group, won in enumerate(wins)
        for play in range(4)
    ]


def audit_of_c6902ec():
    """Noise, and one turn far out."""
    draws = random.Random(0)
    pairs = [*((draws.gauss(0, 1), draws.gauss(0, 1)) for _ in range(60)), (14, 14)]
    turns = [
        {"task": str(n // 4), "turn": n % 4 + 1, "value": x, "advantage": x, "forked_value": y}
        | {"forked_advantage": y}
        for n, (x, y) in enumerate(pairs)
    ]
    correlations = {"value": 0.742, "advantage": 0.742}
    return {"format": 1, "policy": "run", "forks": 8, "turns": turns, "correlations": correlations}


TRAINED = [
    order(1, "a", False),
    order(2, "b", True, 1),
    order(3, "c", False, 2, end="truncated"),
    order(4, "b", False, 3, end="error", error="It broke."),
    walk("long", [-0.9 if n == 65 else 0.7 if n == 30 else 0.1 for n in range(1, 131)], end="truncated"),
    walk("praised", [0.8, 1.2, 0.9]),
    walk("blamed", [-0.8, -1.2, -0.9], row={"level": "hard", "game": "maze"}),
    walk("flat", [0.5, 0.5], row={"level": "easy", "game": "maze"}),
    order(5, "a", True, 4) | {"turns": [turn('Try {"item": "b"} next.', "4")]},
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, known = tmp_path_factory.mktemp("runs"), dict(_references)
    shop = {
        "train-0000": [episode(f"demos:{n}", [turn("What does b cost?")], phase="sft") for n in range(6)],
        "val-0000": validation(1, 2, 4, phase="sft"),
        "train-0001": TRAINED,
        "val-0001": validation(3, 2, 0),
    }
    config = {"data": {"max_turns": 130, "env": {"init_args": {"api_key": KEY}}}}
    pages = {"shop": written_run(folder / "shop", shop, config, credit=audit_of_c6902ec())}
    # All 20 tasks agree. Each is played 8 times, and the page has room for few of those plays.
    agreeing = {
        "train-0000": shop["train-0000"],
        **{
            name: [order(n // 8, "b", n % 8 >= 8 - won, n // 8) for n in range(160)]
            for name, won in (("val-start", 0), ("val-0000", 2), ("val-0001", 6))
        },
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "EPISODE_BYTES", 30_000)
        pages["agreeing"] = written_run(folder / "agreeing", agreeing)
    yield pages
    _references.clear()
    _references.update(known)


@pytest.fixture(scope="module")
def tabs(browser):  # noqa: F811
    return {"shop": Tab(browser), "agreeing": Tab(browser)}


@pytest.fixture
def follow(runs, tabs):
    """After the first, each link is followed in a tab that is open."""

    def follow(link="at=episodes", run="shop"):
        tabs[run].page.goto(f"{runs[run].as_uri()}#{link}")
        tabs[run].page.wait_for_function("() => location.hash.includes('episode=')")
        return tabs[run].page

    yield follow
    for tab in tabs.values():
        tab.check()


def address(page):
    return {name: value for name, [value] in parse_qs(page.evaluate("location.hash")[1:]).items()}


def is_on_screen(page, selector):
    """Its middle, and under nothing else."""
    return page.locator(selector).first.evaluate(
        """node => {
          const { x, y, width, height } = node.getBoundingClientRect();
          return node.contains(document.elementFromPoint(x + width / 2, y + height / 2));
        }"""
    )


def card(number):
    return f"#episode .turn[data-turn='{number}']"


def test_an_episode_has_its_prompt_as_title_with_its_row_and_the_parts_of_its_reward(follow, runs):
    page = follow("episode=train.1.2")
    assert page.text_content("#episode h3") == "Order 2: what does b cost?"
    assert page.locator("#episode .parts > span").all_text_contents() == [
        "correct 1",
        f"{MARKUP} 0.25",
        "tool_calls 1",
    ]
    cells = page.locator("#episode .row pre").all_text_contents()
    assert cells[1:4] == ["answer: 4", f"note: {MARKUP}", 'login: {"api_key": "(hidden)"}']
    assert "zq-" not in runs["shop"].read_text(encoding="utf-8").partition("plotly.js v")[0]
    assert page.locator("#parts figcaption").all_text_contents() == [MARKUP, "correct", "tool_calls"]
    training, held_out = plotted(page, "correct")[0]
    assert (held_out["x"], held_out["y"]) == ([0, 1], pytest.approx([7 / 12, 5 / 12], abs=1e-4))
    assert training["y"] == pytest.approx([2 / 5])


def test_tasks_that_open_alike_are_told_apart_by_their_rows_or_else_their_names(follow):
    titles = follow("split=train&search=hall").locator("#list .title").all_text_contents()
    assert [title.removesuffix(f" · {HALL}") for title in titles] == [
        "Task long",
        "Task praised",
        "level: hard",
        "level: easy",
    ]


def test_an_audit_that_rests_on_one_turn_is_not_trusted(follow):
    page = follow("at=credit")
    sentence = r"There is not enough evidence to trust the credit: .* \(95% interval (\d+)% to (\d+)%\), .*"
    low, high = map(int, re.fullmatch(sentence, page.text_content(".trust")).groups())
    assert low < 50 < high and is_on_screen(page, ".trust")
    assert page.locator("#credit figcaption").last.text_content().endswith("correlation 0.74")


@pytest.mark.parametrize("width", [360, 1280])
def test_the_heading_and_the_strips_lead_to_a_turn(follow, width):
    page = follow("search=%22Room+120.%22")
    page.set_viewport_size({"width": width, "height": 720})
    for lead, number in [
        ("#episode >> text=most blame: turn 65 (-0.9)", 65),  # among the turns that a long episode loses
        ("#episode >> text=most credit: turn 30 (+0.7)", 30),
        ("#episode .hits button", 120),
        ("#episode .strip [data-turn='90']", 90),
        ("#list .strip .hit", 120),
    ]:
        assert not is_on_screen(page, card(number))
        if ".strip" in lead and width < 500:  # where a cell is narrower than Playwright can aim
            page.locator(lead).dispatch_event("click")
        else:
            page.click(lead)
        assert is_on_screen(page, card(number)) and is_on_screen(page, "#episode .bar")
        assert address(page)["turn"] == str(number)
    assert "14 turns are left out" in page.text_content("#episode")
    page.wait_for_function(f"() => document.documentElement.scrollWidth <= {width}")


def test_only_a_turn_below_zero_is_blamed_and_only_one_above_it_is_credited(follow):
    for line, ranks in ((6, ["most credit"]), (7, ["most blame"]), (8, [])):
        page = follow(f"episode=train.1.{line}")
        assert page.locator("#episode .rank").all_text_contents() == ranks
        assert page.locator(f"{card(2)} .rank").count() == len(ranks)


def test_the_failures_are_what_was_played_and_failed_and_a_cut_is_explained(follow):
    page = follow("split=train")
    page.select_option("#outcome", "failure")
    assert listed(page) == [one["task"] for one in TRAINED if not one["success"]]
    page.select_option("#outcome", "demonstration")
    assert len(listed(page)) == 6 and "not scored" in page.text_content("#episode .head")
    page.select_option("#outcome", "cut short")
    assert "data.max_context_tokens" in page.text_content("#episode .head")
    page.locator("#list .title").last.click()
    assert "data.max_turns is 130" in page.text_content("#episode .head")
    # Validation after SFT has that phase too, and was played.
    assert len(listed(follow("split=val&epoch=0&outcome=failure"))) == 12 - 7


def test_before_and_after_counts_every_play(follow):
    page = follow("at=compare")
    assert page.locator("#pair-task option").all_text_contents() == [
        "1 of 4 → 3 of 4, return 0.25 → 0.75: Order 100: what does b cost?",
        "2 of 4 → 2 of 4, return 0.5 → 0.5: Order 101: what does b cost?",
        "4 of 4 → 0 of 4, return 1 → 0: Order 102: what does b cost?",
    ]
    assert page.locator("#sides .head .outcome").all_text_contents() == ["no success", "success"]
    page.click("#before >> text=play 4")
    assert page.locator("#before .reply").last.text_content() == "4"
    assert address(page)["pair-before-play"] == "4"


def test_it_counts_the_plays_that_a_sample_leaves_out_too(follow):
    page = follow("at=compare", "agreeing")
    assert is_on_screen(page, "#pair-task")
    changes = {text.partition(":")[0] for text in page.locator("#pair-task option").all_text_contents()}
    assert changes == {"2 of 8 → 6 of 8, return 0.25 → 0.75"}
    assert re.fullmatch(
        r"6 of 8 plays succeeded, .* holds [1-4] of them\.", page.text_content("#after .tally")
    )


def test_pasted_code_is_one_phrase_and_a_search_can_keep_to_what_the_agent_wrote(follow):
    page = follow("split=train")
    for typed, scope, lines in [
        ('{"item": "b"}', "all", [2, 4, 9]),
        ('{"item": "b"}', "saw", [9]),
        ('{"item": "b"}', "wrote", [2, 4]),
        ('"{"item":"b"}"', "wrote", [2, 4]),
        ('"name": "price", "arguments": {"item": "c', "wrote", [3]),
        ('price(item="b") -"no idea"', "wrote", [2]),
        ('price -{"item": "b"}', "wrote", [1, 3]),
        ('"level: hard"', "all", [7]),
        ("hall", "wrote", []),
    ]:
        page.select_option("#in", scope)
        page.fill("#search", typed)
        assert listed(page, "episode") == [f"train.1.{line}" for line in lines], typed
    page.fill("#search", "4")
    assert page.locator("#episode .reply mark").count() == page.locator("#episode mark").count() == 1


def test_the_address_reopens_what_is_on_the_screen(follow, runs):
    page = follow("")
    assert address(page) == {"at": "top", "episode": "train.1.1"} and page.evaluate("scrollY") == 0
    follow("split=val&outcome=success&search=Room&episode=train.1.5&turn=40")
    assert is_on_screen(page, card(40)) and listed(page) == ["long", "praised", "blamed", "flat"]
    assert address(page) == {"at": "episodes", "search": "Room", "episode": "train.1.5", "turn": "40"}
    page.locator(card(110)).evaluate("card => card.scrollIntoView({block: 'center'})")
    page.wait_for_function("() => location.hash.includes('turn=110')")
    link = page.evaluate("location.href")
    assert not is_on_screen(follow("at=top"), card(1))
    page.goto(link)
    assert is_on_screen(page, card(110)) and page.input_value("#search") == "Room"
    page.locator("#curves").evaluate("section => section.scrollIntoView()")
    page.wait_for_function("() => location.hash.includes('at=curves') && !location.hash.includes('turn')")


def test_the_arrow_keys_move_between_the_listed_episodes(follow):
    page = follow("split=train&outcome=failure")
    page.focus("#outcome")  # as it is when the filter has just been set

    def after(key):
        page.keyboard.press(key)
        assert page.get_attribute("#list [aria-pressed=true]", "data-episode") == address(page)["episode"]
        return int(address(page)["episode"].removeprefix("train.1."))

    assert [after(key) for key in ("ArrowLeft", "ArrowRight", "ArrowRight", "ArrowLeft")] == [1, 3, 4, 3]
    assert page.input_value("#outcome") == "failure"
    page.locator("#list .title").first.click()
    assert [after(key) for key in ("ArrowDown", "ArrowDown", "ArrowUp")] == [3, 4, 3]
    page.focus("#search")
    assert after("ArrowRight") == 3


def test_tasks_that_all_agree_give_no_interval_of_zero_width(follow):
    page = follow("at=top", "agreeing")
    ends = re.findall(r"\(([-\d.]+)%? to ([-\d.]+)%?\)", page.text_content("#results"))
    assert len(ends) == 3 * 5 and all(float(low) < float(high) for low, high in ends)
    gain = r"return \+0.500 \((\S+) to (\S+)\), success \+50.0 points \((\S+) to (\S+)\)"
    found = [float(end) for end in re.search(gain, page.text_content(".heading .gain")).groups()]
    assert found[0] < 0.5 < found[1] and found[2] < 50 < found[3]
    for title in ("Validation return", "Validation success", "Validation pass@8"):
        (band, _), _ = plotted(page, title)
        assert all(high - low > 0.1 for low, high in zip(band["y"][:3], band["y"][:2:-1], strict=True))


def test_pass_at_k_is_in_the_results_and_the_curves(follow):
    page = follow("at=top")
    assert page.locator("#results tr").first.locator("th").all_text_contents()[3:] == ["pass@2", "pass@4"]
    cells = page.locator("#results tr", has_text="after SFT").locator("td").all_text_contents()
    assert [cell.split()[0] for cell in cells[2:]] == [f"{(1 / 2 + 5 / 6 + 1) / 3:.1%}", "100.0%"]
    assert plotted(page, "Validation pass@4")[0][1]["y"] == pytest.approx([1, 2 / 3], abs=1e-4)


@pytest.mark.slow
def test_with_only_a_judge_nothing_is_a_failure_for_lack_of_a_reward(browser, tmp_path):  # noqa: F811
    def judged(*wins):
        return [episode("t", [turn("Write a poem.")], judge={"win": w, "orders": [w, w]}) for w in wins]

    files = {"val-start": judged(0.5, 0.5), "val-0000": judged(1, 0.5)}
    tab = Tab(browser)
    tab.page.goto(written_run(tmp_path, files, figures={"val/judge_only": 1}).as_uri() + "#outcome=failure")
    assert listed(tab.page) == []
    assert tab.page.text_content("#pair-task option") == "win rate 50% → 75%: Write a poem."
    tab.check()


@pytest.mark.parametrize(
    ("win", "more", "words"),
    [
        (0.5, {"end": "error"}, "failed, but it counts as a tie: either the fault was not the policy's"),
        (0.5, {}, "it is the same as at the start of RL"),
        (0, {"end": "truncated", "unscored": True}, "This episode failed, so it lost"),
        (1, {}, "The episode from the start of RL failed"),
    ],
)
def test_a_match_that_the_judge_never_saw_says_why(win, more, words):
    assert words in shown(episode("t", [], judge={"win": win}, **more))["verdict"]


def test_a_huge_row_takes_little_room():
    row = {"x" * 1000 + str(n): ["y" * 10_000] for n in range(500)}
    cells = shown(episode("t", [], row=row))["row"]
    assert len(str(cells)) < 12_000 and cells[-1] == ["…", "460 more columns"]


def test_plays_are_of_one_task_by_its_name_and_opening_and_a_nameless_failure_counts(tmp_path):
    plays = [
        episode("kind", [turn("one")], 0, True),
        episode("", [], 0, end="error"),
        episode("kind", [turn("two")], 1, True),
        episode("board", [turn("three")], 2),
        episode("board", [turn("three")], 3, True),
    ]
    run = report.StoredRun(written_run(tmp_path, {"val-0000": plays}).parent)
    tallies = [one["tally"] for one in report.sample_episodes(run, [], 10**6)["episodes"]]
    assert [(one["successes"], one["plays"]) for one in tallies] == [(1, 2), (1, 2), (1, 1), (1, 2), (1, 2)]
