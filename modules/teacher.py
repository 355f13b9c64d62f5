"""The model that the policy is distilled from: an adapter on the policy's base, or a base of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from lightning.pytorch.utilities import rank_zero_warn
from peft import LoraConfig

from envs.errors import UserError
from modules.blueprint import Blueprint
from modules.model import loading
from modules.model.backbone import POLICY, TEACHER, Backbone
from modules.model.suitability import warn_of_long_context
from modules.options import AgentOptions

TEACHER_TOKENS = 2048  # in a pass, unless the user gives a number. It keeps no activations


class TeacherPlan:
    """What `model.teacher` names, before any weights load."""

    def __init__(self, options: AgentOptions, student: Blueprint) -> None:
        assert options.teacher is not None
        self._name, self._students, self._student = options.teacher, options, student

    @cached_property
    def options(self) -> AgentOptions:
        """Those that would load it as a policy. A whole model gets the smallest adapter, which adds 0."""
        base, adapter = self._name, None
        with self._named():
            if loading.is_adapter(base):
                base, adapter = loading.load_adapter_config(base)[1].base_model_name_or_path or "", base
        base = base or self._students.base_model
        shape = {"lora_rank": 1, "lora_targets": None, "critic_layers": None, "critic": None}
        return replace(self._students, base_model=base, adapter=adapter, teacher=None, **shape)  # type: ignore[arg-type]

    @cached_property
    def blueprint(self) -> Blueprint:
        return Blueprint(self.options)

    @property
    def shared_adapter(self) -> tuple[str, LoraConfig] | None:
        """Where it is and its shape, if it sits on the policy's own base."""
        bases = {Path(loading.source_of(one.base_model)).resolve() for one in (self.options, self._students)}
        if not self.options.adapter or len(bases) > 1:
            return None
        return loading.load_adapter_config(self.options.adapter)

    def check(self, context_tokens: int) -> None:
        """It scores the policy's token ids, so each must mean the same to it."""
        own, blueprint = self._student.tokenizer, self.blueprint
        with self._named():
            tokenizer, config = blueprint.tokenizer, blueprint.check()
        if tokenizer.get_vocab() != own.get_vocab():
            raise UserError(
                f"model.teacher={self._name} has another tokenizer than model.base_model="
                f"{self._students.base_model}, so it cannot score the policy's tokens. Choose a teacher of "
                "the same family, or serve this one and use it as data.teacher in DAgger."
            )
        if config.vocab_size < (rows := self._student.config.get_text_config().vocab_size):
            raise UserError(
                f"model.teacher={self._name} has {config.vocab_size} embeddings, and the policy may sample "
                f"any of its own {rows}."
            )
        if tokenizer.chat_template != own.chat_template:
            rank_zero_warn(
                f"model.teacher={self._name} has another chat template. It reads the policy's prompts as "
                "they are."
            )
        warn_of_long_context(config, context_tokens)

    def load(self, student: Backbone) -> tuple[Backbone, str]:
        """The backbone that runs it, and its adapter there."""
        if self.shared_adapter:
            return student, TEACHER
        with self._named(), torch.random.fork_rng([]):
            return self.blueprint.load(student.device, has_critic=False).requires_grad_(False), POLICY

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            own = str(error).replace("model.base_model=", "the teacher's model ")
            own = own.replace("model.adapter=", "the teacher's adapter ")
            raise UserError(f"model.teacher={self._name} cannot be used. {own}") from error
