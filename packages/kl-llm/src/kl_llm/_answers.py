"""Turns the tokens of a request into an answer: its text, where a stop text ends it, and its calls of tools."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from kl_llm._scheduling.request import Logprob, Request
from kl_llm._text import TextDecoder
from kl_llm._tools import ToolCall, ToolFormat

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass
class Answer:
    """A whole answer from `LLM.complete`, or the new part of one from `LLM.updates`.

    Attributes:
        index: The answer's number in its call. With `n=2`, the first prompt has answers 0 and 1, and the next 2 and 3.
        text: The generated text, without the stop token, stop string or tool calls. Without a tokenizer it is empty.
        tokens: The generated token ids, including the stop token or the tokens of the stop string.
        logprobs: The log probability of each token, if the option `logprobs` was given.
        tool_calls: The functions that the model asks to call. In a stream, they all come with the answer's last part.
        finish_reason: "stop", "length" or "tool_calls". It is None in each part but the last.
        prompt_tokens: The number of tokens in the prompt.
        reused_tokens: How many of the prompt's tokens came from the prefix cache, and were not computed again.
    """

    index: int
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    prompt_tokens: int = 0
    reused_tokens: int = 0


def whole_answers(parts: Iterable[Answer]) -> list[Answer]:
    """The answers that these parts add up to, in order."""
    by_index: dict[int, list[Answer]] = {}
    for part in parts:
        by_index.setdefault(part.index, []).append(part)
    answers = []
    for _, own in sorted(by_index.items()):
        whole = own[-1]
        whole.text = "".join(part.text for part in own)
        whole.tokens = [token for part in own for token in part.tokens]
        whole.logprobs = [logprob for part in own for logprob in part.logprobs]
        answers.append(whole)
    return answers


class _Cutter:
    """Cuts streamed text at the first of some `marks`, and holds back an ending that could still become a mark.

    With the mark "END", adding "the EN" returns "the " and holds "EN".
    """

    def __init__(self, marks: Sequence[str]) -> None:
        self._marks = marks
        self._longest = max(map(len, marks), default=0)
        self.held = ""
        self.has_cut = False

    def add(self, piece: str) -> str:
        """The text that is now known to come before any mark. Once it has cut, `held` has all from the mark on."""
        text = self.held + piece
        if self.has_cut:
            end = 0
        elif places := [place for mark in self._marks if (place := text.find(mark)) >= 0]:
            self.has_cut = True
            end = min(places)
        else:
            near_end = range(max(len(text) - self._longest, 0), len(text))
            starts = (at for at in near_end if any(mark.startswith(text[at:]) for mark in self._marks))
            end = next(starts, len(text))
        self.held = text[end:]
        return text[:end]


class CallFinder:
    """Separates an answer's tool calls from its text, as the text streams in.

    `names` are the functions that the model may call. `is_forced` says that the whole answer is a call.
    """

    def __init__(self, form: ToolFormat, names: Collection[str], *, is_forced: bool) -> None:
        self._form = form
        self._names = names
        self._cutter = _Cutter([form.marker] if form.marker else [])
        self._cutter.has_cut = is_forced
        self._is_at_start = not form.marker

    def add(self, piece: str) -> str:
        """Take the next piece of the answer, and return the text that is now known to be no part of a call."""
        cutter = self._cutter
        if self._is_at_start:
            if not piece.strip():
                cutter.held += piece
                return ""
            self._is_at_start = False
            cutter.has_cut |= piece.lstrip()[0] in "{["
        return cutter.add(piece)

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The text that was held back, less the calls that it turns out to have, and those calls."""
        held = self._cutter.held
        return self._form.split(held, self._names) if self._cutter.has_cut else (held, [])


class AnswerReader:
    """Follows one request. Without a `decoder`, the answer has only tokens."""

    def __init__(
        self, index: int, request: Request, decoder: TextDecoder | None, stops: Sequence[str], calls: CallFinder | None
    ) -> None:
        self.request = request
        self._index = index
        self._decoder = decoder
        self._stops = _Cutter(stops)
        self._calls = calls
        self._count = 0  # The tokens of the answer that have been read.

    def read(self) -> Answer | None:
        """What has been added since the last call, if anything.

        A request that has failed raises its error, unless a stop text had ended its answer before that.
        """
        request = self.request
        outcome = request.outcome  # It is read first, since no token follows it.
        tokens = request.tokens[request.prompt_length + self._count :]
        if not tokens and outcome is None:
            return None
        part = Answer(self._index, prompt_tokens=request.prompt_length, reused_tokens=request.reused or 0)
        for token in tokens:
            part.tokens.append(token)
            if self._decoder is not None and token not in request.stop_tokens:
                self._add_text(part, self._stops.add(self._decoder.add(token)))
            if self._stops.has_cut:
                request.is_cancelled = True
                outcome = "stop"
                break
        if isinstance(outcome, Exception):
            raise outcome
        part.logprobs = request.logprobs[self._count : self._count + len(part.tokens)]
        self._count += len(part.tokens)
        if outcome is not None:
            self._finish(part, outcome)
        return part

    def _add_text(self, part: Answer, text: str) -> None:
        part.text += text if self._calls is None else self._calls.add(text)

    def _finish(self, part: Answer, reason: FinishReason) -> None:
        if self._decoder is not None:
            self._add_text(part, self._stops.add(self._decoder.rest()))
        if not self._stops.has_cut:
            self._add_text(part, self._stops.held)
        if self._calls is not None:
            text, part.tool_calls = self._calls.finish()
            part.text += text
        part.finish_reason = "tool_calls" if part.tool_calls and reason == "stop" else reason
