"""Real chat templates, as TRL ships them, on tokenizers that are quick to build."""

import copy
import re
import warnings
from datetime import date
from functools import cache
from importlib.metadata import distribution

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from datamodules.chat import Chat
from tests.support.models import WORDS, tiny_tokenizer

TODAY = date(2031, 2, 3)
FOLDER = distribution("trl").locate_file("trl/chat_templates")
EVERY_TEMPLATE = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
LLAMA_TOKENS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
GEMMA_TOKENS = ["<bos>", "<start_of_turn>", "<end_of_turn>"]
_MARKUP = re.compile(
    r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|</?s>|<\w+_of_\w+>|\[/?(?:INST|THINK|SYSTEM_PROMPT)\]|</?(?:assistant|user)>"
)


def tokenizer_with(template):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.chat_template = (FOLDER / f"{template}.jinja").read_text()
    special = {"llama": LLAMA_TOKENS, "gemma": GEMMA_TOKENS}.get(template[:5])
    if special:
        tokenizer.add_special_tokens({"bos_token": special[0], "extra_special_tokens": special[1:]})
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


@cache
def _vocabulary(kind):
    if kind == "byte-level":
        core = Tokenizer(models.BPE())
        core.pre_tokenizer, core.decoder = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
        )
        trainer = trainers.BpeTrainer(
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
        )
    else:  # as transformers converts Llama 2's and Mistral's
        core = Tokenizer(models.BPE(byte_fallback=True))
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        core.decoder = decoders.Sequence(steps)
        trainer = trainers.BpeTrainer(
            special_tokens=[f"<0x{byte:02X}>" for byte in range(256)], show_progress=False
        )
    core.train_from_iterator([*WORDS.split(), *(f"a {word}" for word in WORDS.split())], trainer)
    return re.sub(r'"added_tokens":\[.*?\],"normalizer"', '"added_tokens":[],"normalizer"', core.to_str())


def tokenizer_for(template, kind):
    """With whatever looks like the template's markup as special tokens, as its own model has them."""
    text = (FOLDER / f"{template}.jinja").read_text()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_vocabulary(kind)),
        bos_token="<BOS>",
        eos_token="<EOS>",
        extra_special_tokens=sorted(set(_MARKUP.findall(text))),
        chat_template=text,
    )
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


@cache
def chat_for(template, kind="byte-level"):
    tokenizer = tokenizer_for(template, kind)
    tags = re.findall(r'</?tool_(?:call|response)>|<\|"\|>', tokenizer.chat_template)
    tokenizer.add_tokens(sorted(set(tags)))
    chat = Chat(tokenizer, today=TODAY)
    with warnings.catch_warnings(action="ignore"):
        assert chat.calls
    return chat
