"""Everything that touches weights."""

import logging

# On some CPUs, importing bitsandbytes warns about an inference-only kernel that is never used here.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)

from datamodules.released import keep_old_paths  # noqa: E402
from modules.agent import Agent  # noqa: E402
from modules.samplers import LocalSampler, VLLMSampler, VLLMServerSampler  # noqa: E402
from modules.training.parallel import AdapterDDP  # noqa: E402

keep_old_paths(
    __name__,
    algorithm="estimators objectives",
    model="architecture attention backbone critic loading projections random_model tiny_model",
    training="checkpoints learner metrics out_of_memory packing parallel scoring",
)

__all__ = ["AdapterDDP", "Agent", "LocalSampler", "VLLMSampler", "VLLMServerSampler"]
