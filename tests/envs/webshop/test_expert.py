import itertools
import random
from statistics import mean

import pytest

from envs import WebShop
from envs.webshop.loading import load_catalogue
from envs.webshop.reward import purchase_reward

SEEDS = range(60)


def test_expert_scores_well_in_few_turns(catalogue, layout, finish):
    env, played = WebShop(catalogue, layout), []
    for seed in SEEDS:
        env.reset(seed=seed)
        played.append(finish(env))
    assert mean(reward for _, reward in played) > 0.7
    assert mean(len(actions) for actions, _ in played) < 6


def test_expert_copies_from_the_instruction_and_the_pages(catalogue, layout):
    env = WebShop(catalogue, layout)
    for seed in SEEDS:
        seen, _ = env.reset(seed=seed)
        search = env.expert()
        assert all(word in seen.lower() for word in search.removeprefix("search[")[:-1].split())
        observation, _, done, _, info = env.step(search)
        while not done:
            seen += observation
            action = env.expert()
            assert action in info["actions"]
            assert (action[5:] if layout == "compact" else action[6:-1]) in seen.lower()
            observation, _, done, _, info = env.step(action)


def test_expert_ignores_the_hidden_goal(layout, finish):
    env, shop = WebShop(layout=layout), load_catalogue("builtin", None)
    for seed in range(20):
        goal, other = (shop.goal("synthetic", "product", "train", seed + shift) for shift in (0, 100))
        env.reset(options={"goal": goal._asdict()})
        actions, _ = finish(env)
        env.reset(options={"goal": other._replace(instruction_text=goal.instruction_text)._asdict()})
        assert finish(env)[0] == actions


def test_expert_recovers_from_any_play(catalogue, layout, finish):
    env, rng, losses = WebShop(catalogue, layout), random.Random(0), []
    for seed in range(100):
        env.reset(seed=seed)
        _, undisturbed = finish(env)
        _, info = env.reset(seed=seed)
        for _ in range(rng.randint(1, 12)):
            action = rng.choice([*[env.expert()] * 4, *info["actions"], "search[black]", "search[ ]", "wait"])
            if action != "click[buy now]":
                info = env.step(action)[4]
        losses.append(undisturbed - finish(env)[1])
    assert mean(losses) < 0.02


def test_expert_pages_through_a_long_option_group(shop, finish):
    env = WebShop(str(shop), "compact")
    goal = {"asin": "A3", "attributes": [], "goal_options": {"pattern": "no. 45"}, "price_upper": 1e6}
    env.reset(options={"goal": goal | {"instruction_text": "Find me rugs with pattern: no. 45"}})
    actions, reward = finish(env)
    assert actions[2:] == ["click[more pattern]"] * 2 + ["click[no. 45]", "click[buy now]"]
    assert reward == 1


def test_expert_reads_a_human_instruction(shop, layout, finish):
    env = WebShop(str(shop), layout, goals="human", split_by="official")
    observation, _ = env.reset(seed=0, options={"split": "test"})
    assert "i need a large camping mug, and price lower than" in observation
    assert env.task_count("test") == 1
    assert finish(env)[1] == 1


@pytest.mark.parametrize(
    "script",
    [[""], ["click[buy now]"], ["search[black]"], ["search[black]", "click[next >]", "click[< prev]"]],
    ids=["idle", "invalid", "searching", "looping"],
)
def test_scripts_that_do_no_work_score_below_the_expert(layout, script, finish):
    env = WebShop(layout=layout)
    for seed in range(5):
        env.reset(seed=seed)
        earned = sum(env.step(action)[1] for action in itertools.islice(itertools.cycle(script), 20))
        env.reset(seed=seed)
        assert earned == 0 < finish(env)[1]


def test_search_options_and_price_all_matter_in_the_builtin_shop(finish):
    env, shop = WebShop(layout="compact"), load_catalogue("builtin", None)
    expert, vague_search, no_options, too_dear = [], [], [], []
    for seed in range(200):
        goal = shop.goal("synthetic", "product", "train", seed)
        wanted, own = goal.goal_options.values(), shop.find(goal.asin)
        assert purchase_reward(goal, own, wanted, own.price) == 1
        env.reset(seed=seed)
        actions, reward = finish(env)
        expert.append(reward)
        vague = shop.product(shop.search(goal.query)[0])
        offered = [value for value in wanted if any(value in values for values in vague.options.values())]
        vague_search.append(purchase_reward(goal, vague, offered, vague.price))
        no_options.append(purchase_reward(goal, own, [], own.price))
        too_dear.append(shop.product(shop.search(actions[0][7:-1])[0]).price > goal.price_upper)
    assert mean(expert) > 0.2 + max(mean(vague_search), mean(no_options))
    assert mean(too_dear) > 0.1


def test_expert_goes_on_from_a_good_search_that_is_not_its_own(layout, finish):
    env, searches_again, returns = WebShop(layout=layout), [], []
    for seed in range(20):
        env.reset(seed=seed)
        own, (_, undisturbed) = env.expert(), finish(env)
        env.reset(seed=seed)
        env.step("search[black]")
        assert env.expert() == own
        env.step(f"search[{' '.join(reversed(own[7:-1].split()))}]")
        actions, reward = finish(env)
        searches_again.append(own in actions)
        returns.append(reward - undisturbed)
    assert not any(searches_again) and min(returns) == 0
