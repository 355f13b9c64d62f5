"""One iteration of TRL's GRPOTrainer, on the episodes that ours played."""

import os
import tempfile
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel, load_peft_weights, set_peft_model_state_dict
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.speed.meter import Cost, Meter
from benchmarks.speed.ours import Setup
from benchmarks.training import DEVICE
from datamodules import Episode
from modules.model import loading
from modules.model.backbone import POLICY, REFERENCE, lora_parameters
from recipe.api import quieten_libraries


def as_one_row(episode: Episode) -> dict[str, Any]:
    """TRL's form of an episode: the first prompt, all that follows it, and which of that the model wrote."""
    start, last = len(episode.turns[0].context_ids), episode.turns[-1]
    row = last.context_ids + last.reply_ids
    mask = [0] * len(row)
    for turn in episode.turns:
        mask[len(turn.context_ids) : len(turn.context_ids) + len(turn.reply_ids)] = [1] * len(turn.reply_ids)
    return {
        "prompt_ids": row[:start],
        "completion_ids": row[start:],
        "env_mask": mask[start:],
        "total_reward": episode.total_reward,
    }


def run(setup: Setup, episodes: list[Episode], batch_size: int) -> Cost:
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    quieten_libraries()
    workload, dtype = setup.workload, setup.dtype
    # Our loader, because it keeps bitsandbytes from repacking the base into a form that passes no gradient.
    base = loading.load_base(setup.model, "nf4", dtype, DEVICE)
    model = PeftModel.from_pretrained(base, setup.adapters, is_trainable=True)
    meter = Meter(base.get_input_embeddings(), lambda: POLICY)

    def rollout(prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        """Generates each turn as TRL's own tool loop does, then goes on from the reply that ours drew."""
        meter.enter("rollout")
        for turn in range(workload.turns):
            if contexts := [e.turns[turn].context_ids for e in episodes if turn < len(e.turns)]:
                replies = trainer._generate_single_turn(contexts, None, {}, 1)[0]
                assert max(map(len, replies)) == workload.reply
        meter.enter("score")
        rows = list(map(as_one_row, episodes))
        return {"logprobs": None, **{name: [row[name] for row in rows] for name in rows[0]}}

    class Timed(GRPOTrainer):
        def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
            meter.enter("update")
            return super().compute_loss(*args, **kwargs)

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            meter.keep_gradient(lora_parameters(model, POLICY))

        def on_step_end(self, *_: Any, **__: Any) -> None:
            meter.enter("")

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=setup.iterations,
            learning_rate=0.0,
            max_grad_norm=0.0,
            beta=setup.kl_coef,
            use_bias_correction_kl=False,
            loss_type="grpo",
            num_generations=workload.group_size,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=workload.episodes // batch_size,
            max_completion_length=workload.reply,
            generation_kwargs={"min_new_tokens": workload.reply},
            pad_to_multiple_of=None,
            activation_checkpointing=False,
            use_cpu=DEVICE.type == "cpu",
            bf16=dtype == torch.bfloat16,
            fp16=dtype == torch.float16,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Timed(
            model,
            reward_funcs=lambda total_reward, **_: total_reward,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": ["unused"] * workload.tasks}),
            processing_class=loading.load_tokenizer(setup.model),
            rollout_func=rollout,
            callbacks=[Watch()],
        )
        # TRL's reference is a copy of the adapter that it was given.
        reference = load_peft_weights(str(setup.adapters / REFERENCE), device=DEVICE.type)
        set_peft_model_state_dict(model, reference, adapter_name="ref")
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return meter.cost
