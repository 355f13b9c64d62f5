"""A secret reaches what needs it, and nothing that is stored or printed."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
import zlib
from contextlib import suppress
from functools import partial

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import recipe
from envs import UserError
from recipe.cli import main
from recipe.config import scrubbing
from recipe.config.variables import concealed, escaped, expanded
from tests.recipe.study.test_sweep import bench  # noqa: F401
from tests.recipe.test_cli import refusal
from tests.support import keyed
from tests.support.envs import Doors
from tests.support.runs import ROOT, SMALL_RUN, read_rows, small_run_args

KEY, OTHER = "zqmark-7f3a9c1e5b", "zqmark-0d8b2e6a44"
QUICK = {
    "trainer.max_epochs": 1,
    "phases.sft_epochs": 0,
    "data.env_workers": 0,
    "model.check_gradient": False,
}
QUICK |= {
    "phases.critic_warmup_epochs": 0,
    "data.episodes_per_epoch": 2,
    "data.val_episodes": 2,
    "data.max_turns": 1,
}


class Locked(Doors):
    """It shows its key, as a careless tool's result would."""

    def __init__(self, api_key: str = "", greeting: str = "", max_tokens: int = 5):
        super().__init__()
        if api_key not in (KEY, OTHER):
            raise UserError(f"https://shop.example/?k={api_key} refuses us.")
        self.opening = f"{greeting} {api_key}"

    def reset(self, **how):
        return self.opening, super().reset(**how)[1]


LOCKED = f"{__name__}.Locked"


@pytest.fixture(autouse=True)
def as_a_new_process(monkeypatch):
    monkeypatch.setattr(scrubbing, "_references", {})


def leaks(folder):
    """The files with a key, in their bytes or in what those unpack to."""

    def forms(file):
        yield (data := file.read_bytes())
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                yield from map(archive.read, archive.namelist())
        for packed in re.findall(rb"[A-Za-z0-9+/]{200,}=*", data) if file.suffix == ".html" else ():
            with suppress(ValueError, zlib.error):
                yield zlib.decompress(base64.b64decode(packed), 47)

    files = [file for file in folder.rglob("*") if file.is_file()]
    assert files
    return [file for file in files if "zqmark-" in str(file) or any(b"zqmark-" in one for one in forms(file))]


def env(**arguments):
    return {"data": {"env": {"class_path": "mine.Env", "init_args": arguments}}}


def server(**fields):
    return env(tools=[{"command": "server", **fields}])


@pytest.mark.parametrize(
    "config",
    [
        server(env={"SHOP_KEY": KEY}),
        server(env={"SHOP": KEY}),
        server(
            env=dict.fromkeys(("MYSQL_PWD", "API_KEY_2", "DB_PASSWORD_PROD", "SECRET_KEY_BASE"), "zqmark-x")
        ),
        server(env={"DATABASE_URL": f"postgresql://me:{KEY}@localhost/shop"}),
        server(env={"HEADERS": json.dumps({"Authorization": f"Bearer {KEY}"})}),
        server(args=["--api-key", KEY, "--port", "80"]),
        server(args=[f"--token={KEY}"]),
        server(args=["run", "-e", f"GITHUB_TOKEN={KEY}"]),
        server(args=["--header", f"Authorization: Bearer {KEY}"]),
        server(args=["-c", f"server --password {KEY} --quiet"]),
        env(tools=[{"url": f"https://shop.example/mcp?user=me&apiKey={KEY}"}]),
        env(tools=[{"url": f"https://shop.example/s/{KEY}{KEY}/mcp"}]),
        env(
            tools=[
                {"url": "https://shop.example/mcp", "headers": {"X-Shop": "zqmark-x", "Cookie": f"a={KEY}"}}
            ]
        ),
        env(url=f"https://{KEY}@shop.example"),
        env(headers={"X-Api-Key": KEY, "Authorization": f"Bearer {OTHER}"}),
        env(api_key=KEY, token=KEY, password=f"{KEY} and more", hf_token=KEY, api_keys=[KEY, OTHER]),
        env(dsn=f"host=localhost password={KEY}"),
        env(members={"shop": server(env={"SHOP_KEY": KEY})["data"]["env"]}),
        {"model": {"sampler": {"init_args": {"url": f"http://me:{KEY}@127.0.0.1:8000"}}}},
        {"trainer": {"logger": [{"dict_kwargs": {"api_key": KEY}}]}},
    ],
)
def test_a_typed_secret_becomes_a_reference_that_gives_it_back(config, monkeypatch):
    taken = {}
    stored = concealed(config, taken)
    assert "zqmark-" not in str(stored) and concealed(stored) == stored
    for name, value in taken.items():
        monkeypatch.setenv(name, value)
    assert expanded(stored) == config


@pytest.mark.parametrize(
    "config",
    [
        env(max_tokens="512", eos_token="<|im_end|>", answer_key="answer", key="question", secret="apple"),
        env(system_prompt="Run echo ${HOME}. The password: swordfish", hint="Try ls ${HOME}/x"),
        env(prompt="${QUESTION}", form="${question}", api_key="unused", tokenizer="Qwen/Qwen2.5-1.5B"),
        env(url="http://127.0.0.1:8000/v1?max_tokens=5", variables={"AWS_SECRET_ACCESS_KEY": "testing"}),
        server(env={"LOG_LEVEL": "debug", "MAX_TOKENS": "4096", "MODEL": "gpt-4o-mini-2024-07-18"}),
        server(env={"PWD": "/srv/shop", "PASSWORD_LENGTH": "12", "API_KEY_HEADER": "X-Key"}),
        server(env={"KEY_FILE": "/etc/shop/a1b2c3d4.pem", "GOOGLE_APPLICATION_CREDENTIALS": "~/gcp.json"}),
        server(args=["--max-tokens", "100000", "--no-auth", "--port=80", "@scope/server-files@2025.1.14"]),
        server(args=["--header", "Authorization: Bearer ${AUTH}"], env={"AUTH": "unused"}),
        {"data": {"system_prompt": "${HOME}", "stop_strings": ["${END}"]}},
    ],
)
def test_settings_and_prompts_stay_as_they_are(config):
    assert concealed(config) == config == expanded(config)


def test_a_header_that_is_a_word_is_not_stored_and_stays_in_episodes(monkeypatch):
    taken = {}
    stored = concealed(env(tools=[{"headers": {"X-Tools": "issues", "Accept": "text/plain"}}]), taken)
    assert taken == {"RECIPE_DATA_ENV_TOOLS_0_HEADERS_X_TOOLS": "issues"}
    monkeypatch.setenv(*taken.popitem())
    assert "issues" in str(expanded(stored)) and "issues" not in str(stored)
    assert scrubbing.scrubbed("Two issues.") == "Two issues."


def test_a_variable_in_a_servers_env_is_scrubbed_from_texts_and_from_no_number(monkeypatch):
    monkeypatch.setenv("SHOP_PIN", "123456")
    expanded(server(env={"PIN": "${SHOP_PIN}"}))
    line = json.dumps({"return": 0.123456, "turns": [{"observation": "It is 123456."}]})
    assert json.loads(scrubbing.scrubbed_json(line)) == {
        "return": 0.123456,
        "turns": [{"observation": "It is ${SHOP_PIN}."}],
    }


def test_no_shipped_config_is_taken_to_hold_a_secret():
    configs = [yaml.safe_load(one.read_text()) for one in ROOT.glob("[ce]*/**/*.yaml")]
    assert len(configs) > 20 and concealed(configs) == configs


@given(st.lists(st.sampled_from(["$", "${A}", "${b}", "{", "}", " ", "x", "/"])).map("".join))
def test_an_escaped_text_means_itself(text):
    for config in (env(name=text), server(args=[text])):
        assert expanded(escaped(config)) == config


def test_an_unset_variable_is_named_before_anything_loads(capsys, tmp_path):
    args = small_run_args("no/model", tmp_path, {"data.env": LOCKED, "data.env.api_key": "${SHOP_KEY}"})
    assert "data.env.api_key refers to the environment variable SHOP_KEY" in refusal(capsys, args)


def test_no_message_about_the_options_shows_a_secret(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    (tmp_path / "cpu").mkdir()
    for file, key in (("shop.yaml", KEY), ("cpu/shop.yaml", OTHER)):
        config = {"data": {"env": {"class_path": LOCKED, "init_args": {"api_key": key}}}}
        (tmp_path / file).write_text(yaml.safe_dump(config | {"model": {"base_model": "builtin-tiny"}}))
    for more in (
        ["--print_config"],
        ["--data.env.max_tokens", json.dumps([{"env": {"SHOP_KEY": "zqmark-of-a-list"}}])],
        ["--data.evn.password=zqmark-misspelt"],
        ["--data.env=envs.Tasks", "--data.env.tools=[{env: {SHOP_KEY: zqmark-unclosed}"],
    ):
        with pytest.raises(SystemExit):
            main(["fit", f"--config={tmp_path / 'shop.yaml'}", *more])
        said = "".join(capsys.readouterr())
        assert "zqmark-" not in said and "${RECIPE_" in said


@pytest.mark.guard
def test_a_python_call_keeps_its_key_and_resumes_with_another(tiny_model, tmp_path, capsys, monkeypatch):
    options = {**SMALL_RUN, **QUICK, "model.base_model": tiny_model, "trainer.default_root_dir": tmp_path}
    run = recipe.fit(**options | {"data.env": partial(Locked, api_key=KEY)})
    with pytest.raises(UserError, match="Set the environment variable RECIPE_DATA_ENV_API_KEY"):
        recipe.fit(ckpt_path=run.folder)
    monkeypatch.setenv("RECIPE_DATA_ENV_API_KEY", "zqmark-revoked")
    with pytest.raises(UserError, match=r"k=\$\{RECIPE_DATA_ENV_API_KEY\} refuses us"):
        recipe.fit(ckpt_path=run.folder)
    monkeypatch.setenv("SHOP_KEY", OTHER)
    again = {"env": partial(Locked, api_key="${SHOP_KEY}")}
    rows = recipe.fit(ckpt_path=run.folder, data=again, trainer={"max_epochs": 2}).metrics
    assert rows[-1]["epoch"] == 1 and not any("val/changed_after" in row for row in rows)
    assert "${SHOP_KEY}" in (run.folder / "config.yaml").read_text()
    assert not leaks(tmp_path) and "zqmark-" not in "".join(capsys.readouterr())


@pytest.mark.slow
def test_an_older_runs_key_is_not_shown_and_its_texts_keep_their_meaning(tmp_path, capsys):
    run = shutil.copytree(ROOT / "tests/fixtures/run-format-1", tmp_path / "old")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["data"]["env"] = {"class_path": LOCKED, "init_args": {"api_key": KEY, "greeting": "${NOT_SET}"}}
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    pages = tmp_path / "pages"
    main(["report", str(run), str(ROOT / "tests/fixtures/run-format-1"), f"--out={pages / 'both.html'}"])
    assert not leaks(pages)
    main(["fit", f"--ckpt_path={run}", "--trainer.max_epochs=4", "--data.env_workers=0"])
    main(["fit", f"--ckpt_path={run}", "--trainer.max_epochs=5", f"--data.env.api_key={OTHER}"])
    for epoch in (3, 4):
        assert '"observation": "${NOT_SET} ${' in (run / f"episodes/val-000{epoch}.jsonl").read_text()
    assert not leaks(run) and "zqmark-" not in "".join(capsys.readouterr())


@pytest.mark.guard
def test_an_mcp_server_gets_its_keys_and_nothing_else_does(
    tiny_model, tmp_path, capfd, monkeypatch, task_cache
):
    tasks, proof, out = tmp_path / "tasks.jsonl", tmp_path / "proof", tmp_path / "out"
    tasks.write_text("".join(json.dumps({"prompt": f"pear {n}", "answer": 4}) + "\n" for n in range(10)))
    monkeypatch.setenv("SECOND", OTHER)
    variables = {"SHOP_KEY": KEY, "LOG_FILE": str(proof)}
    tool = {"command": sys.executable, "args": [keyed.__file__, "--api-key", "${SECOND}"], "env": variables}
    arguments = {"train": str(tasks), "tools": [tool], "reward": "tests.support.tools.score"}
    options = QUICK | {"data.env": {"class_path": "envs.Tasks", "init_args": arguments}}
    options |= {"data.episodes_per_epoch": 1, "data.val_episodes": 0, "data.max_context_tokens": 1000}
    options |= {"trainer.logger": "TensorBoardLogger", "trainer.logger.save_dir": str(out / "logs")}
    main(small_run_args(tiny_model, out / "runs", options))
    [run] = (out / "runs").iterdir()
    assert proof.read_text() == keyed.proof_of(KEY + OTHER) and read_rows(run)[-1]["train/errors"] == 0
    assert "${SECOND}" in (out / "logs/lightning_logs/version_0/hparams.yaml").read_text()
    assert not leaks(out) and not leaks(task_cache) and "zqmark-" not in "".join(capfd.readouterr())


@pytest.mark.slow
def test_a_study_hands_its_runs_the_key_and_keeps_none(bench, capfd):  # noqa: F811
    options = QUICK | {"data.env": LOCKED}
    study = {"grid": {"data.env.api_key": [KEY]}, "tests": {"other": {"data.env.api_key": OTHER}}}
    [row] = bench.sweep(options, **study)
    assert row["status"] == "finished" and row["other/return"]
    assert not leaks(bench.out) and "zqmark-" not in "".join(capfd.readouterr())
    assert "differ only in a secret" in refusal(
        capfd, bench.file(options, grid={"data.env.api_key": [KEY, OTHER]})
    )


@pytest.mark.slow
def test_the_real_command_keeps_its_key_from_wandb_and_from_an_export(tiny_model, tmp_path):
    options = QUICK | {"data.env": LOCKED, "data.env.api_key": KEY, "data.env_workers": 1}
    options |= {"trainer.logger": "WandbLogger", "trainer.logger.save_dir": str(tmp_path)}
    variables = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}

    def said(*args):
        command = [sys.executable, "-m", "recipe", *args]
        done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=True)
        return done.stdout + done.stderr

    output = said(*small_run_args(tiny_model, tmp_path / "runs", options))
    variables["RECIPE_DATA_ENV_API_KEY"] = KEY
    output += said("export", *(tmp_path / "runs").iterdir(), f"--out={tmp_path / 'export'}")
    assert list(tmp_path.glob("wandb/*/*.wandb")) and not leaks(tmp_path) and "zqmark-" not in output
