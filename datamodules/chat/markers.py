"""Finds text that a chat template has been applied to already, which would be wrapped again."""

from collections.abc import Iterable

from datamodules.chat.prompts import Chat
from datamodules.chat.template import message
from envs.messages import Message

# A file may have been made for another model: ChatML, Llama 3, Gemma, Mistral, DeepSeek, Phi and gpt-oss.
_KNOWN = (
    *("<|im_start|>", "<|im_end|>", "<|begin_of_text|>", "<|start_header_id|>", "<|eot_id|>"),
    *(
        "<start_of_turn>",
        "<end_of_turn>",
        "[INST]",
        "[/INST]",
        "<\uff5cUser\uff5c>",
        "<\uff5cAssistant\uff5c>",
    ),
    *("<|system|>", "<|user|>", "<|assistant|>", "<|start|>", "<|message|>"),
)
_OPENERS = ("<s>", "<bos>", "<\uff5cbegin\u2581of\u2581sentence\uff5c>")
WRAPPED = (
    "has been through a chat template already, and would be wrapped again. Give its plain text, or a list of "
    "messages. If the markers are meant as text, put a word before them."
)
SPELT = "hold a chat template's marker, which the model will take as plain text"


class Markers:
    def __init__(self, chat: Chat) -> None:
        ids = chat.prompt_ids([message(role, "a") for role in ("user", "assistant", "user")])
        added = chat.tokenizer.added_tokens_decoder
        own = {added[token].content for token in ids if token in added}
        # `<s>` is HTML too, and a prompt may well ask for think tags.
        own = {one for one in own - {"<s>", "</s>"} if one[0] in "<[" and "think" not in one.lower()}
        self.all = tuple(sorted({*own, *_KNOWN}))

    def are_in(self, messages: Iterable[Message]) -> bool:
        return any(marker in one["content"] for one in messages for marker in self.all)

    def wrap(self, messages: Iterable[Message]) -> bool:
        """Whether a prompt begins with one and has another, unlike a text that speaks of them."""
        texts = (one["content"].lstrip() for one in messages if one["role"] in ("system", "user"))
        return any(
            text.startswith((*self.all, *_OPENERS)) and sum(map(text.count, self.all)) > 1 for text in texts
        )
