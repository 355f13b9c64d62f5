"""Options that the user set, and that do nothing."""

import shutil
import warnings

import pytest

from recipe.build import set_up
from recipe.config.idle_options import warn_of_idle_options
from tests.support.runs import ALGORITHMS, ROOT, configured, flags, overlay, slow

LEAST = {"data.env": "tests.support.envs.Doors", "trainer.accelerator": "cpu"}


def idle(source, options, *configs):
    with warnings.catch_warnings(record=True, action="always") as warned:
        args = [
            *(f"--config={config}" for config in configs),
            *flags({**LEAST, "model.base_model": source, **options}),
        ]
        setup = set_up(configured(["fit", *args]))
        warn_of_idle_options(setup.config, setup.agent, setup.data.playground)
    return [str(warning.message) for warning in warned if "no effect" in str(warning.message)]


@pytest.mark.parametrize(
    ("others", "option", "value"),
    [
        ({"advantages.estimator": "monte_carlo"}, "advantages.lam", 0.9),  # typed, though it is the default
        (overlay("grpo"), "advantages.gamma", 0.5),
        (overlay("grpo"), "model.critic_lr", 0.5),
        (overlay("reinforce"), "model.clip", 0.1),
        ({}, "trainer.gradient_clip_algorithm", "value"),
        ({"phases.sft_epochs": 0}, "data.demos", "demos.jsonl"),
        ({"phases.sft_epochs": 1, "trainer.max_epochs": 1}, "model.lr", 0.1),
        ({"data.minibatch_size": 64}, "model.stop_kl", 0.1),
        ({"model.adapter": "adapter"}, "model.lora_rank", 8),
        ({}, "data.action_tag", "do"),
        ({}, "data.env_timeout", 5),
        ({}, "data.chat_template_kwargs", {"enable_thinking": False}),
    ],
)
def test_it_is_named_once_and_nothing_else_is(tiny_model, others, option, value):
    [warning] = idle(tiny_model, {**others, option: value})
    assert warning.startswith(f"{option} has no effect: ")


def test_options_that_do_something_are_not_named(tiny_model):
    options = {
        "advantages.lam": 0.5,
        "model.clip": 0.1,
        "phases.sft_epochs": 1,
        "data.demos": 3,
        "model.lr": 0.1,
    }
    assert idle(tiny_model, options) == []


@pytest.mark.parametrize("algorithm", [name if name == "grpo" else slow(name) for name in ALGORITHMS])
def test_in_a_copy_of_a_shipped_config_only_the_edits_count(tiny_model, tmp_path, algorithm):
    config = tmp_path / "sokoban_tiny.yaml"
    shutil.copy(ROOT / "configs" / config.name, config)
    assert idle(tiny_model, overlay(algorithm), config) == []
    config.write_text(config.read_text() + "advantages:\n  lam: 0.8\n")
    assert len(idle(tiny_model, overlay(algorithm), config)) == (algorithm not in ("turn_ppo", "token_ppo"))


def test_a_section_that_is_given_whole_counts(tiny_model):
    [warning] = idle(tiny_model, {"advantages": {"estimator": "monte_carlo", "lam": 0.5}})
    assert warning.startswith("advantages.lam has no effect")


def test_a_shipped_configs_template_arguments_need_no_tokenizer():
    config = ROOT / "configs" / "webshop.yaml"
    assert "chat_template_kwargs" in config.read_text()
    assert idle("./no/such/model", {}, config) == []
