"""What `serve` does with a batch of requests."""

import json

import pytest

from envs.endpoint.completions import Completions
from envs.endpoint.protocol import Refusal
from envs.endpoint.server import Call
from recipe import api
from recipe.commands.serve import Server
from recipe.config.given import Given
from tests.support.programs import user
from tests.support.runs import small_run


@pytest.mark.guard
def test_each_request_gets_its_own_limit_and_schema_and_a_hopeless_one_costs_no_other(tiny_model, tmp_path):
    options = {"trainer.max_epochs": 1, "model.sft_lr": 1e-9, "data.max_context_tokens": 200}
    run = small_run(tiny_model, tmp_path, options | {"data.val_episodes": 0, "data.val_temperature": 0})

    def under(schema):
        return {
            "max_tokens": 30,
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        }

    endless = under({"type": "string", "minLength": 5000}) | {"max_tokens": 9999}
    bodies = [
        {},
        {"max_tokens": 2},
        {"max_tokens": 30},
        endless,
        under({"const": 7}),
        under({"const": "</think>"}),
    ]
    calls = [Call(Completions().read({"messages": user("door"), **body}), b"") for body in bodies]
    with api.opened("serve", str(run.path), Given.of({})) as setup:
        setup.load_weights()
        with setup.agent.sampler.session():
            Server(setup).answer(calls)
    usual, short, long, full, seven, hopeless = (call.answer.result(0) for call in calls)
    assert [reply.usage[1] for reply in (usual, short, long)] == [4, 2, 30]
    assert sum(full.usage) == 200 and full.is_cut and json.loads(seven.text) == 7 and not seven.is_cut
    assert isinstance(hopeless, Refusal) and "cannot be enforced" in str(hopeless)
