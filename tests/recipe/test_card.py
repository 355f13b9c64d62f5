"""Cards and systems that the usual path does not serve, as their drivers and torch would describe them."""

import os
from types import SimpleNamespace

import pytest
import torch

from envs import UserError
from modules import Agent, LocalSampler, VLLMSampler
from modules.model.attention import has_flash_kernel
from modules.samplers.local.in_place import bags_serve
from recipe.cli import main
from recipe.config.card import refuse_unusable_card
from tests.recipe.test_cli import refusal
from tests.support.runs import ROOT, configured, small_run_args

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def describe(smi_says, cuda, capability=None):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\necho '{smi_says}'\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: smi_says.partition(",")[0])

    return describe


@pytest.mark.parametrize(
    ("smi_says", "cuda", "capability", "phrases"),
    [
        (
            "NVIDIA RTX 3060, 8.6, 550.54.14",
            "13.0",
            None,
            ["needs driver 580", "driver is 550", "CUDA 12 build"],
        ),
        ("NVIDIA RTX 3060, 8.6, 580.65.06", None, None, ["build without CUDA", "newest CUDA build"]),
        ("NVIDIA RTX 3060, 8.6, 580.65.06", "13.0", None, ["cannot open it"]),
        ("NVIDIA GTX 1080, 6.1, 580.65.06", "13.0", (6, 1), ["no kernels for the NVIDIA GTX 1080", "cu126"]),
        ("Tesla V100, 7.0, 535.1", "13.0", None, ["needs driver 580", "cu126"]),
        ("Failed to initialize NVML: Driver/library version mismatch", "13.0", None, ["mismatch", "Restart"]),
    ],
)
def test_the_cause_and_the_remedy_are_named_in_place_of_the_cpu_recipe(
    machine, capsys, smi_says, cuda, capability, phrases
):
    machine(smi_says, cuda, capability)
    message = refusal(capsys, ["fit", f"--config={ROOT}/configs/webshop.yaml"])
    assert [phrase for phrase in phrases if phrase not in message] == []


@pytest.mark.parametrize(
    ("smi_says", "capability"), [("No devices were found", None), ("", (7, 5)), ("", (8, 9)), ("", (13, 0))]
)
def test_no_card_and_a_usable_one_pass(machine, smi_says, capability):
    machine(smi_says, "13.0", capability)
    assert refuse_unusable_card() is None


def test_whoever_asks_for_the_cpu_gets_it(machine, monkeypatch, tiny_model, tmp_path):
    machine("NVIDIA RTX 3060, 8.6, 550.54.14", None)
    main(small_run_args(tiny_model, tmp_path / "runs", command="validate"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    main(small_run_args(tiny_model, tmp_path / "runs", {"trainer.accelerator": "auto"}, "validate"))
    assert len(list((tmp_path / "runs").iterdir())) == 2


@pytest.mark.parametrize(
    ("gib", "rocm", "phrase"), [(16, None, "build without ROCm"), (16, "7.1", "cannot open"), (2, None, None)]
)
def test_an_amd_card_is_named_and_a_processors_own_graphics_are_not(
    machine, monkeypatch, tmp_path, gib, rocm, phrase
):
    machine("No devices were found", None)
    (folder := tmp_path / "card1" / "device").mkdir(parents=True)
    (folder / "mem_info_vram_total").write_text(f"{gib * 2**30}\n")
    for name in ("AMD_COMPUTE", "AMD_CARDS"):
        monkeypatch.setattr(f"recipe.config.card.{name}", tmp_path)
    monkeypatch.setattr(torch.version, "hip", rocm)
    if phrase is None:
        assert refuse_unusable_card() is None
        return
    with pytest.raises(UserError, match=f"AMD card of 16 GiB.*{phrase}"):
        refuse_unusable_card()


@pytest.mark.parametrize("has_flash", [False, True])
def test_rocm_is_taken_neither_for_a_cpu_nor_for_an_nvidia_card(machine, monkeypatch, has_flash):
    machine("", None, (10, 3))
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *shape, device, dtype: empty(*shape, dtype=dtype))
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda call: has_flash)
    assert has_flash_kernel(torch.device("cuda"), torch.bfloat16) == has_flash
    assert not bags_serve(SimpleNamespace(is_cuda=True, is_cpu=False))


def test_a_mac_is_told_that_it_gets_the_cpu_and_is_refused_its_gpu(machine, monkeypatch, capsys, tiny_model):
    machine("No devices were found", None)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with pytest.raises(SystemExit, match="2"):
        main(["fit", f"--config={ROOT}/configs/webshop.yaml", "--trainer.accelerator=mps"])
    printed = capsys.readouterr()
    assert printed.out.startswith("This trainer cannot use a Mac's GPU") and "not on mps" in printed.err
    with pytest.raises(UserError, match="not on mps"):  # as under a Trainer that was built by hand
        Agent(tiny_model).load_weights(torch.device("mps"))


def test_native_windows_is_sent_to_wsl_at_the_start(monkeypatch, capsys, tiny_model, tmp_path):
    monkeypatch.setattr("platform.system", lambda: "Windows")
    assert "WSL" in refusal(capsys, small_run_args(tiny_model, tmp_path))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("major", "quantization", "sampler"),
    [(7, "nf4", LocalSampler), (7, "none", VLLMSampler), (8, "nf4", VLLMSampler)],
)
def test_a_card_without_bfloat16_samples_from_nf4_locally(
    machine, monkeypatch, recwarn, major, quantization, sampler
):
    machine("Tesla T4", "13.0", (major, 5))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    monkeypatch.setattr("modules.samplers.vllm.colocated.find_spec", lambda _: sampler is VLLMSampler or None)
    configs = [f"--config={ROOT}/configs/{name}.yaml" for name in ("webshop", "hardware/16gb")]
    options = configured(["fit", *configs, f"--model.quantization={quantization}"]).model
    assert type(Agent(**vars(options)).sampler) is sampler
    assert any("Tesla T4 can only emulate" in str(one.message) for one in recwarn) == (
        sampler is LocalSampler
    )
