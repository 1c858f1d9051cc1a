"""Writes answers as the objects of OpenAI's API."""

from __future__ import annotations

import collections
import json
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from kl_llm._answers import Answer
from kl_llm._scheduling.request import Logprob
from kl_llm._server.bodies import Body

_LEAST_LOGPROB = -9999.0  # JSON has no infinity, and OpenAI writes this.


class Reply:
    """The reply to one request, whole or in chunks. `token_text` spells a token."""

    def __init__(self, body: Body, model: str, token_text: Callable[[int], str], *, is_chat: bool) -> None:
        self._body = body
        self._token_text = token_text
        self._is_chat = is_chat
        kind = "chat.completion" if is_chat else "text_completion"
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": f"{kind}.chunk" if is_chat and body.streams else kind,
            "created": int(time.time()),
            "model": model,
        }
        self._usage: collections.Counter[str] = collections.Counter()
        self._offsets: dict[int, int] = {}  # For each answer that has begun, the length of its tokens' texts so far.

    def whole(self, answers: Sequence[Answer]) -> dict[str, Any]:
        return {**self._head, "choices": list(map(self._choice, answers)), "usage": self._counts()}

    def chunk(self, part: Answer) -> dict[str, Any]:
        return {**self._head, "choices": [self._choice(part)]}

    def usage_chunk(self) -> dict[str, Any]:
        return {**self._head, "choices": [], "usage": self._counts()}

    def _counts(self) -> dict[str, Any]:
        usage = self._usage
        return {
            "prompt_tokens": usage["prompt"],
            "completion_tokens": usage["answer"],
            "total_tokens": usage["prompt"] + usage["answer"],
            "prompt_tokens_details": {"cached_tokens": usage["reused"]},
        }

    def _choice(self, part: Answer) -> dict[str, Any]:
        is_first = part.index not in self._offsets
        self._offsets.setdefault(part.index, 0)
        self._usage["answer"] += len(part.tokens)
        if is_first and part.index % (self._body.count // len(self._body.prompts)) == 0:  # A prompt counts once.
            self._usage.update(prompt=part.prompt_tokens, reused=part.reused_tokens)
        choice: dict[str, Any] = {"index": part.index, "logprobs": None, "finish_reason": part.finish_reason}
        if self._body.options.get("logprobs") is not None:
            choice["logprobs"] = self._chat_logprobs(part) if self._is_chat else self._text_logprobs(part)
        if not self._is_chat:
            return choice | {"text": part.text}
        message: dict[str, Any] = {"role": "assistant"} if is_first else {}
        message["content"] = part.text
        if part.tool_calls:
            message["content"] = part.text if part.text.strip() else None
            message["tool_calls"] = [
                {
                    **({"index": index} if self._body.streams else {}),
                    "id": uuid.uuid4().hex[:9],  # Some chat templates demand this length.
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
                }
                for index, call in enumerate(part.tool_calls)
            ]
        return choice | {"delta" if self._body.streams else "message": message}

    def _chat_logprobs(self, part: Answer) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            text = self._token_text(token)
            is_whole = "\N{REPLACEMENT CHARACTER}" not in text
            encoded = list(text.encode()) if is_whole else None
            return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": encoded}

        def with_others(one: Logprob) -> dict[str, Any]:
            return entry(one.token, one.logprob) | {"top_logprobs": [entry(*other) for other in one.top.items()]}

        return {"content": list(map(with_others, part.logprobs))}

    def _text_logprobs(self, part: Answer) -> dict[str, Any]:
        texts = [self._token_text(one.token) for one in part.logprobs]
        offsets = []
        for text in texts:
            offsets.append(self._offsets[part.index])
            self._offsets[part.index] += len(text)

        def by_text(top: dict[int, float]) -> dict[str, float]:
            """Of two tokens with one text, the likelier counts."""
            found: dict[str, float] = {}
            for token, logprob in top.items():
                found.setdefault(self._token_text(token), max(logprob, _LEAST_LOGPROB))
            return found

        return {
            "tokens": texts,
            "token_logprobs": [max(one.logprob, _LEAST_LOGPROB) for one in part.logprobs],
            "top_logprobs": [by_text(one.top) for one in part.logprobs],
            "text_offset": offsets,
        }
