"""An export's model card: how to prompt it, how it was trained, what it scored, and how to publish it."""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Template

from recipe.analysis.results import (
    JUDGE_ONLY,
    SFT_STEPS_LEFT,
    Row,
    comparable,
    figures,
    milestones,
    win_rate_cells,
)
from recipe.config.arguments import flatten
from recipe.config.typed import Config
from recipe.runs.folder import StoredRun
from recipe.runs.resume import SFT_STEPS_DONE

# A card is published, so it has no option that may hold a path, a URL or a key.
_SHARED = "seed_everything model.quantization model.lora_rank model.lora_alpha data.max_turns"
_PHASES = {
    "sft": ("SFT", "sft", "model.sft_lr data.sft_minibatch_size"),
    "dagger": ("DAgger", "dagger", "model.dagger_lr data.episodes_per_epoch"),
    "rl": (
        "RL",
        "reinforcement-learning",
        "advantages.estimator advantages.gamma advantages.lam model.level model.objective model.clip "
        "model.lr kl.coef kl.target data.episodes_per_epoch data.group_size data.temperature",
    ),
}

_CARD = """---
{{ header }}---

# An agent for {{ environment }}

{% if gap is none -%}
A LoRA adapter for `{{ base }}`.
{%- if nf4 %} It was trained on that base in NF4 with double quantisation: load the base so, or the replies
will differ.{% endif %}
{%- else -%}
`{{ base }}`{% if nf4 %}, dequantised from NF4,{% endif %} with a LoRA adapter merged in. On the prompt
below, its logits are within {{ "%.1g" | format(gap) }} of the adapter's.
{%- endif %}

## Prompt format

Use the tokenizer's chat template. Each observation is a user message, and each reply an assistant message.
{% if format.chat_template_kwargs %}Give the template `{{ format.chat_template_kwargs | tojson }}`.
{% endif -%}
{% if format.history_turns is none %}Keep every earlier turn{% else %}Keep only the last
{{ format.history_turns }} earlier turns{% endif %}.
{% if format.tools %}Give the template `tools`, as `prompt_format.json` lists them:
{% for tool in format.tools %}`{{ tool.function.name }}`{{ "." if loop.last else ", " }}{% endfor %}
A call's result is a `tool` message. A reply with no call is the answer
{%- elif format.reply_format == "plain" %}The reply, after any `</think>`, is the action
{%- else %}The action is
between `<{{ format.action_tag }}>` and `</{{ format.action_tag }}>`{% endif %}.
Sample at most {{ format.generation.max_new_tokens }} tokens, with no top-k, top-p or repetition penalty.
`prompt_format.json` holds these settings{% if format.system_prompts %}, and each member's prompt{% endif %}.
A first prompt is, exactly:

{{ fence }}
{{ prompt }}
{{ fence }}

## Scores

{% if scores -%}
{% for line in scores %}| {{ line | join(" | ") }} |
{% endfor %}
These are the run's own figures on held-out tasks, at temperature {{ format.generation.temperature or 0 }}.
{%- if "Win rate" in scores[0] %} The win rate is a judge's, against the start of RL.{% endif %}
{%- if gap is not none %} They were measured before merging.{% endif %}
{%- if is_best %} These weights have the best of them, so expect less on other tasks.{% endif %}
{% endif -%}
{% if not is_scored %}These very weights were not validated.
{% endif %}
## Training

Epochs: {{ epochs }}.

| Option | Value |
| --- | --- |
{% for name, value in settings.items() %}| `{{ name }}` | {{ value }} |
{% endfor %}
{%- if gap is not none %}
## A GGUF file

In this folder, with a checkout of llama.cpp at `$LLAMA_CPP`:

```bash
{{ commands | join("\\n") }}
```
{% endif %}"""


@dataclass(frozen=True)
class History:
    """Of the exported weights, which may be an early checkpoint of a longer run."""

    epochs: dict[str, int]  # of each phase that has changed the policy
    rows: list[Row]
    own_row: Row | None  # the validation of these weights
    is_best: bool

    @classmethod
    def of(cls, config: Config) -> "History":
        if checkpoint := config.checkpoint:
            run = StoredRun.holding(checkpoint.path)
        else:
            run = StoredRun(Path(str(config.model.adapter)).parent)
        every_row = run.rows() if run else []
        last = checkpoint.head["epoch"] if checkpoint else max((r["epoch"] for r in every_row), default=-1)
        rows = [row for row in every_row if row["epoch"] <= last]
        if checkpoint and rows and SFT_STEPS_DONE in checkpoint.head and SFT_STEPS_LEFT not in rows[-1]:
            rows = [row for row in rows if row["epoch"] < last]  # a resume has since finished that epoch
        own = next((row for row in rows if row["epoch"] == last and "val/return" in row), None)
        phases = [config.phases.phase_at(epoch) for epoch in range(int(last) + 1)]
        epochs = {phase: count for phase in _PHASES if (count := phases.count(phase))}  # type: ignore[arg-type]
        is_best = bool(checkpoint and run and checkpoint.path.name == run.best.name)
        return cls(epochs, comparable(rows[:-1]) + rows[-1:], own, is_best)

    def scores(self) -> list[list[str]]:
        """A table, without the columns that the run has no figures for."""
        lines = []
        for label, row in milestones(self.rows).items():
            is_own = self.own_row is not None and row["epoch"] == self.own_row["epoch"]
            tasks = f"{row['val/tasks_played']:.0f}" if "val/tasks_played" in row else ""
            name = f"**{label}: this model**" if is_own else label
            paid = [""] * 4 if row.get(JUDGE_ONLY) else figures(row, "val")
            lines.append([name, tasks, *paid, *win_rate_cells(row, "val")])
        header = ["Validation", "Tasks"]
        header += [text for name in ("Return", "Success", "Win rate") for text in (name, "95% interval")]
        filled = [place for place in range(len(header)) if any(line[place] for line in lines)]
        table = [header, ["---"] * len(header), *lines]
        return [[line[place] for place in filled] for line in table] if lines else []


def publishing_commands(folder: str, is_merged: bool) -> list[str]:
    path = Path(folder)
    gguf = f"--outfile {shlex.quote(str(path / 'agent.gguf'))} --outtype f16"
    converting = [f'python "$LLAMA_CPP/convert_hf_to_gguf.py" {shlex.quote(str(path))} {gguf}'] * is_merged
    return [*converting, f"hf upload USER/NAME {shlex.quote(str(path))} . --private"]


def model_card(
    config: Config, environment: str, prompt_format: dict[str, Any], prompt: str, gap: float | None
) -> str:
    """`gap` is that of a merged model's logits, and null for an adapter."""
    history, options = History.of(config), flatten(config.stored)
    names = " ".join([_SHARED, *(_PHASES[phase][2] for phase in history.epochs)]).split()
    is_distilled = "rl" in history.epochs and config.model.teacher
    header = {
        "base_model": config.model.base_model,
        "library_name": "peft" if gap is None else "transformers",
        "pipeline_tag": "text-generation",
        "tags": [
            "agent",
            *(_PHASES[one][1] for one in history.epochs),
            *["distillation"] * bool(is_distilled),
        ],
    }
    card = Template(_CARD).render(
        header=yaml.safe_dump(header),
        environment=environment,
        base=config.model.base_model,
        nf4=config.model.quantization == "nf4",
        gap=gap,
        format=prompt_format,
        prompt=prompt,
        fence="`" * max(3, 1 + max(map(len, re.findall("`+", prompt)), default=0)),
        scores=history.scores(),
        is_scored=history.own_row is not None,
        is_best=history.is_best,
        epochs=", then ".join(f"{n} of {_PHASES[phase][0]}" for phase, n in history.epochs.items()) or "none",
        settings={
            name: json.dumps(options[name]).strip('"') for name in names if options.get(name) is not None
        },
        commands=publishing_commands(".", is_merged=True),
    )
    return card + "\n"
