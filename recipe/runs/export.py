"""Writes a run's policy, with all that is needed to prompt it as it was trained."""

import json
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from datamodules import RolloutDataModule
from datamodules.chat.ollama import modelfile
from datamodules.demos.files import read_conversations
from datamodules.playing.rules import Rules
from envs.errors import UserError
from envs.messages import Tool
from modules import Agent
from modules.merging import save_merged
from modules.model.licence import carry_licence
from modules.model.loading import save_tokenizer
from recipe.analysis.probe import Findings, Probe
from recipe.config.typed import Config
from recipe.runs.card import model_card

PROMPT_FORMAT = 1


def write_export(
    config: Config,
    agent: Agent,
    data: RolloutDataModule,
    prompt_format: dict[str, Any],
    folder: Path,
    merged_dtype: torch.dtype | None,
) -> None:
    chat = data.playground.rules.chat
    said = [("system", prompt_format["system_prompt"]), ("user", "OBSERVATION")]
    messages = [{"role": role, "content": text} for role, text in said if text]
    prompt_ids = chat.prompt_ids(messages, prompt_format["tools"])
    gap = None
    if merged_dtype is None:
        agent.save_adapter(folder, chat.tokenizer_changes())
    else:
        generation = GenerationConfig(**prompt_format["generation"])
        gap = save_merged(agent, folder, merged_dtype, generation, prompt_ids)
        save_tokenizer(agent.tokenizer, folder, chat.tokenizer_changes())
        print(f"On a first prompt, its logits are within {gap:.1g} of the adapter's.")
        _spell_rope_as_before(folder / "config.json")
        (folder / "Modelfile").write_text(modelfile(chat, prompt_format), encoding="utf-8")
    environment = data.playground.train_pool.traits().name if data.options.env else "its demonstrations"
    card = model_card(config, environment, prompt_format, chat.decode(prompt_ids), gap)
    (folder / "README.md").write_text(card, encoding="utf-8")
    carry_licence(agent.options.base_model, folder)
    (folder / "prompt_format.json").write_text(json.dumps(prompt_format, indent=2) + "\n", encoding="utf-8")


def _spell_rope_as_before(file: Path) -> None:
    """Ollama does not read transformers 5's `rope_parameters`, and would take 10,000 for RoPE's base."""
    config = json.loads(file.read_bytes())
    rope = config.get("rope_parameters") or {}
    if "rope_theta" in rope:  # or each kind of layer has its own
        config["rope_theta"] = rope["rope_theta"]
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = rope
        file.write_text(json.dumps(config, indent=2) + "\n")


def prompt_format_of(data: RolloutDataModule) -> dict[str, Any]:
    rules, chat = data.playground.rules, data.playground.rules.chat
    sampling = (
        {"temperature": data.options.temperature_in("val"), "top_k": 0, "top_p": 1.0}
        if data.options.temperature_in("val")
        else {}
    )
    resets = (
        Probe(data.playground.train_pool, rules, Findings(print)).tasks("train") if data.options.env else []
    )  # a reset may set the prompt
    opened = [played for played in resets if played.episode.end != "error"]
    by_member = {played.episode.env: played.instructions for played in reversed(opened)}
    if any(played.instructions != by_member[played.episode.env] for played in opened):
        warnings.warn(
            "The system prompt changes with the task. The export holds only an example.", stacklevel=1
        )
    usual = (
        opened[0].instructions
        if opened
        else rules.instructions(data.playground.train_pool.traits().system_prompt)
    )
    tools = list(opened[0].tools) if opened else []
    if not data.options.env:
        usual, tools = _of_demonstrations(Path(str(data.options.demos)).expanduser(), usual, rules)
    return {
        "format": PROMPT_FORMAT,
        "system_prompt": usual,
        "system_prompts": {member: text for member, text in by_member.items() if member},
        "tools": tools,
        "max_turns": rules.max_turns,
        "max_context_tokens": rules.max_context_tokens,
        "history_turns": chat.history_turns,
        "chat_template_kwargs": chat.template_kwargs,
        "date": chat.today.isoformat(),
        "reply_format": rules.reply_format.kind,
        "action_tag": rules.reply_format.tag,
        "generation": {
            "do_sample": bool(sampling),
            **sampling,
            "repetition_penalty": 1.0,
            "max_new_tokens": rules.max_reply_tokens,
            "eos_token_id": sorted(chat.stop_token_ids),
            "pad_token_id": chat.end_of_turn,
            "stop_strings": data.options.stop_strings or None,
        },
    }


def _of_demonstrations(path: Path, usual: str, rules: Rules) -> tuple[str, list[Tool]]:
    """The system prompt and the tools that most rows have."""
    try:
        rows = read_conversations(path, rules.max_observation_chars)
    except UserError as error:
        warnings.warn(f"The export lacks the demonstrations' system prompt and tools. {error}", stacklevel=1)
        return usual, []
    openings = Counter(
        json.dumps([usual if row.system is None else row.system, row.tools or []]) for row in rows
    )
    if len(openings) > 1:
        warnings.warn(
            "The demonstrations differ in system prompt or tools. The export holds the most common.",
            stacklevel=1,
        )
    system, tools = json.loads(openings.most_common(1)[0][0])
    return system, tools
