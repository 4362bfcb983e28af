"""Queries that are conversations: lists of messages with a ``role`` and a ``content``."""

from collections.abc import Mapping
from typing import Any

from pathkernel.core.errors import PathKernelError
from pathkernel.transformers.text import is_text


def is_chat(value: Any) -> bool:
    if not (isinstance(value, list | tuple) and value):
        return False
    return all(isinstance(message, Mapping) and "role" in message for message in value)


def with_answer(prompt: Any, answer: Any) -> list[Any]:
    """A chat, and the text or the messages that follow it."""
    if answer is None:
        return list(prompt)
    return [*prompt, *answer] if is_chat(answer) else [*prompt, {"role": "assistant", "content": answer}]


def written_chat(messages: list[Any], tokenizer: Any) -> tuple[str, int]:
    """The chat up to the last word of its answer, as the tokenizer's template writes it, and where that starts."""
    if not getattr(tokenizer, "chat_template", None):
        raise PathKernelError(
            "A chat is written out by the tokenizer's chat template. That is a program, so the run does not keep it. "
            "Pass a tokenizer that has one: load(path, tokenizer=tokenizer)."
        )
    answer = messages[-1].get("content")
    if len(messages) < 2 or messages[-1]["role"] != "assistant" or not is_text(answer):
        raise PathKernelError('A chat must end with the answer to explain, as {"role": "assistant", "content": "..."}.')
    chat = tokenizer.apply_chat_template(messages, tokenize=False, continue_final_message=True).rstrip()
    if not chat.endswith(answer.strip()):
        raise PathKernelError("The chat template rewrites this answer. Pass a row with `input_ids` and `labels`.")
    return chat, len(chat) - len(answer.strip())
