"""From messages to token ids, and from sampled ids to reasoning and an answer. The template says how."""

from datamodules.chat.prompts import Chat

__all__ = ["Chat"]
