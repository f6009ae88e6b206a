"""Answers to /v1/completions and /v1/chat/completions."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace

import umbel
from umbel import Completion, Generation
from umbel.compatibility import TAKES
from umbel.server.bodies import Json
from umbel.server.choices import ChatWriter, ChoiceWriter, TextWriter
from umbel.server.errors import bad_field
from umbel.server.exchange import Exchange
from umbel.server.metrics import Metrics
from umbel.server.orders import Order, chat_order, completion_order

_PROMPT_OPTIONS = TAKES["score"] - {"eos_token_id"}


class Completions:
    def __init__(self, model: "umbel.LanguageModel", name: str, metrics: Metrics) -> None:
        self._model, self._name, self._metrics = model, name, metrics
        info = model.info  # what a seed's text depends on
        build = umbel.__version__, info.backend, info.instruction_set, info.dtype
        self._fingerprint = "-".join(["umbel", *build])

    async def text(self, exchange: Exchange) -> None:
        order = await exchange.read(completion_order)
        if order.echo and order.logprobs and self._model.info.encoder_layers:
            raise bad_field(
                "echo",
                "echo with logprobs scores the prompt, which an encoder-decoder model does not "
                "predict. Leave either out.",
            )
        await self._answer(exchange, order, TextWriter)

    async def chat(self, exchange: Exchange) -> None:
        order = await exchange.read(chat_order)
        if not self._model.info.has_chat_template:
            raise bad_field(
                "messages",
                "The model has no chat template, so it cannot take messages. Use /v1/completions, "
                "or start the server with --chat-template.",
            )
        await self._answer(exchange, order, ChatWriter)

    async def _answer(self, exchange: Exchange, order: Order, kind: type[ChoiceWriter]) -> None:
        head = {
            "id": f"{kind.id_prefix}-{secrets.token_hex(12)}",
            "object": kind.chunk_object if order.stream else kind.answer_object,
            "created": int(time.time()),
            "model": self._name,
            "system_fingerprint": self._fingerprint,
        }
        await (self._stream if order.stream else self._whole)(exchange, order, kind, head)

    async def _whole(
        self, exchange: Exchange, order: Order, kind: type[ChoiceWriter], head: Json
    ) -> None:
        async with self._model.astream(order.prompts, **order.options) as stream:
            async for _ in self._metrics.watch(stream, exchange.started):
                pass
            generations: list[Generation] = await stream.result()
        self._metrics.count_prompts(generations)

        def answer() -> Json:
            choices = [
                kind(order, i * order.n + j, generation, self._model.tokenizer).whole(completion)
                for i, generation in enumerate(generations)
                for j, completion in enumerate(_best(generation.completions, order.n))
            ]
            return head | {"choices": choices, "usage": _usage(generations)}

        await exchange.send_json(answer)

    async def _stream(
        self, exchange: Exchange, order: Order, kind: type[ChoiceWriter], head: Json
    ) -> None:
        head = head | {"usage": None} if order.stream_usage else head
        prompts = await self._read_prompts(order, kind)
        choices = [
            kind(order, index, prompts[index // order.n], self._model.tokenizer)
            for index in range(len(prompts) * order.n)
        ]
        options = order.options | {"prompt_logprobs": False}
        async with self._model.astream(order.prompts, **options) as stream:
            async for events in self._metrics.watch(stream, exchange.started):
                # Nothing is sent before the first event, so that a refusal can have its status.
                if not exchange.streaming:
                    await _open(exchange, head, choices, in_thread=order.echo)
                chunks = (
                    choices[event.prompt_index * order.n + event.index].chunk(event)
                    for event in events
                    if event.index is not None  # else a beam that may yet lose
                    and (event.text or event.finish_reason or order.logprobs)
                )
                await exchange.send_events(head | {"choices": [chunk]} for chunk in chunks)
            generations: list[Generation] = await stream.result()
        if order.options.get("prompt_logprobs"):  # all that they found was what scoring had left
            generations = [replace(generation, cached_tokens=0) for generation in generations]
        self._metrics.count_prompts(generations)
        usage = head | {"choices": [], "usage": _usage(generations)}
        await exchange.send_events([usage] if order.stream_usage else [], last=True)

    async def _read_prompts(self, order: Order, kind: type[ChoiceWriter]) -> list[Generation]:
        """A stream's events do not have the prompts' tokens and scores, so those come first."""
        if not (order.prompt_logprobs or (order.logprobs and kind is TextWriter)):
            return [Generation([], [], 0, 0)] * len(order.prompts)
        options = {name: order.options[name] for name in order.options.keys() & _PROMPT_OPTIONS}
        read: list[Generation] = await self._model.agenerate(order.prompts, max_tokens=0, **options)
        return read


async def _open(
    exchange: Exchange, head: Json, choices: list[ChoiceWriter], *, in_thread: bool
) -> None:
    await exchange.send_events([])
    for choice in choices:
        if opening := await asyncio.to_thread(choice.opening) if in_thread else choice.opening():
            await exchange.send_events([head | {"choices": [opening]}])


def _length(completion: Completion) -> int:
    return len(completion.tokens) + (completion.end_token is not None)


def _best(completions: list[Completion], n: int) -> list[Completion]:
    """For best_of: by log-probability per token."""
    if len(completions) <= n:
        return completions
    return sorted(completions, key=lambda c: -c.score / max(_length(c), 1))[:n]


def _usage(generations: Sequence[Generation]) -> Json:
    read = sum(len(generation.prompt_tokens) for generation in generations)
    written = sum(_length(c) for generation in generations for c in generation.completions)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(g.cached_tokens for g in generations)},
    }
