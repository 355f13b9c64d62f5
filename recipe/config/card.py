"""Tells a machine with no card from one whose card torch cannot use, and says what to install."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch

from envs.errors import UserError

SECONDS_TO_ANSWER = 20
OLDEST_DRIVERS = {12: 525, 13: 580}  # for each major release of CUDA
OLDEST_FOR_CUDA_13 = (7, 5)  # Turing
# Where Linux's driver for AMD's cards takes work, and where it lists them.
AMD_COMPUTE, AMD_CARDS = Path("/dev/kfd"), Path("/sys/class/drm")
SMALLEST_AMD_CARD = 7 * 2**30  # less is a processor's own graphics, or too small for any config
_ON_THE_CPU = "To use the CPU all the same, set the environment variable CUDA_VISIBLE_DEVICES to nothing."


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, ...] | None = None
    driver: int | None = None


def refuse_unusable_card() -> None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    if cause := _missing_kernels() if torch.cuda.is_available() else _unseen_card() or _unseen_amd_card():
        raise UserError(f"{cause} {_ON_THE_CPU}")


def _missing_kernels() -> str | None:
    if not torch.version.cuda or not (built := torch.cuda.get_arch_list()):
        return None
    card = Card(torch.cuda.get_device_name(), torch.cuda.get_device_capability())
    assert card.capability is not None
    for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(built)):
        target = divmod(int(number), 10)
        # A binary serves later cards of its own generation, and portable code serves any later card.
        if target <= card.capability and (kind == "compute" or target[0] == card.capability[0]):
            return None
    return (
        f"torch {torch.__version__} has no kernels for the {card.name}, whose compute capability is "
        f"{'.'.join(map(str, card.capability))}: it has {', '.join(built)}. {_what_to_install(card)}"
    )


def _unseen_card() -> str | None:
    if not (program := shutil.which("nvidia-smi")):
        return None
    query = [program, "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=SECONDS_TO_ANSWER)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"NVIDIA's driver does not answer: {error}. Restart the machine, or install the driver again."
    said = (answer.stdout + answer.stderr).strip().partition("\n")[0]
    if "No devices were found" in said:
        return None
    if not (found := re.match(r"(.+), (\d+)\.(\d+), (\d+)", said)):
        return (
            f"NVIDIA's driver is installed, but torch sees no card, and nvidia-smi says: {said} Restart the "
            "machine, or install a current driver."
        )
    card = Card(found[1], (int(found[2]), int(found[3])), int(found[4]))
    start = f"This machine has an {card.name}, but torch {torch.__version__}"
    if not torch.version.cuda:
        return f"{start} is a build without CUDA. {_what_to_install(card)}"
    needed = OLDEST_DRIVERS.get(int(torch.version.cuda.partition(".")[0]), 0)
    if card.driver and card.driver < needed:
        return (
            f"{start} is built for CUDA {torch.version.cuda}, which needs driver {needed} or later, and the "
            f"driver is {card.driver}. {_what_to_install(card)}"
        )
    return (
        f"{start} cannot open it. Check CUDA_VISIBLE_DEVICES, and that a container is given the card; or "
        "restart the machine, if the driver was updated or the machine has slept."
    )


def _unseen_amd_card() -> str | None:
    files = AMD_CARDS.glob("card*/device/mem_info_vram_total") if AMD_COMPUTE.exists() else ()
    if (size := max((int(file.read_text()) for file in files), default=0)) < SMALLEST_AMD_CARD:
        return None
    start = f"This machine has an AMD card of {size / 2**30:.0f} GiB, but torch {torch.__version__}"
    if torch.version.hip:
        return (
            f"{start} cannot open it. Check that ROCm supports it, and that you may write to {AMD_COMPUTE}."
        )
    return (
        f"{start} is a build without ROCm. Install torch's ROCm build, with the command that "
        "pytorch.org/get-started gives for it."
    )


def _what_to_install(card: Card) -> str:
    build = "Install torch's {} build, with the command that pytorch.org/get-started gives for it"
    if card.capability and card.capability < OLDEST_FOR_CUDA_13:
        return build.format("CUDA 12.6 (cu126)") + ": later ones leave out Pascal and Volta."
    if card.driver and card.driver < OLDEST_DRIVERS[13]:
        return f"Update the driver to {OLDEST_DRIVERS[13]} or later. Or: {build.format('CUDA 12')}."
    return build.format("newest CUDA") + "."
