"""Answers to /v1/completions and /v1/chat/completions."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import umbel
from umbel import Generation
from umbel.compatibility import TAKES
from umbel.openai_api.completions import CompletionRequest, read_request, token_count
from umbel.openai_api.fields import FieldError, Json, with_temperature
from umbel.server import limits
from umbel.server.catalogue import Catalogue
from umbel.server.choices import ChatWriter, ChoiceWriter, TextWriter
from umbel.server.exchange import DONE, Exchange
from umbel.server.metrics import Metrics
from umbel.server.trials import GrammarTrials

_PROMPT_OPTIONS = TAKES["score"] | {"token_healing"}
_COMPLETION_TOKENS = 16  # OpenAI's default; a chat runs to the context's edge


class Completions:
    def __init__(
        self,
        model: "umbel.LanguageModel",
        catalogue: Catalogue,
        metrics: Metrics,
        trials: GrammarTrials,
    ) -> None:
        self._model, self._catalogue = model, catalogue
        self._metrics, self._trials = metrics, trials
        info = model.info  # what a seed's text depends on
        build = umbel.__version__, info.backend, info.instruction_set, info.dtype
        self._fingerprint = "-".join(["umbel", *build])

    async def answer(self, exchange: Exchange, *, chat: bool) -> None:
        request = await exchange.read(partial(self._read, chat=chat))
        request = request._replace(options=await self._trials.passed(request.options))
        kind = ChatWriter if chat else TextWriter
        head = {
            "id": f"{kind.id_prefix}-{secrets.token_hex(12)}",
            "object": kind.chunk_object if request.stream else kind.answer_object,
            "created": int(time.time()),
            "model": self._catalogue.name_for(request.options),
            "system_fingerprint": self._fingerprint,
        }
        await (self._stream if request.stream else self._whole)(exchange, request, head)

    def _read(self, fields: Json, *, chat: bool) -> CompletionRequest:
        fields = self._catalogue.resolved(fields)
        return servable(read_request(fields, chat=chat), fields, self._model)

    def _writer(self, request: CompletionRequest, index: int, prompt: Generation) -> ChoiceWriter:
        kind = ChatWriter if request.chat else TextWriter
        return kind(request, index, prompt, self._model.tokenizer)

    async def _whole(self, exchange: Exchange, request: CompletionRequest, head: Json) -> None:
        async with self._model.astream(request.prompts, **request.options) as stream:
            async for _ in limits.bounded(
                self._metrics.watch(stream, exchange.started), request.logprobs
            ):
                pass
            generations: list[Generation] = await stream.result()
        self._metrics.count_prompts(generations)

        def answer() -> Json:
            choices = (
                self._writer(request, i * request.n + j, generation).whole(completion)
                for i, generation in enumerate(generations)
                for j, completion in enumerate(request.kept(generation.completions))
            )
            usage = _usage(generations)
            return (
                head | {"choices": choices, "usage": usage} | _prompt_ids(request, generations[0])
            )

        await exchange.send_json(answer)

    async def _stream(self, exchange: Exchange, request: CompletionRequest, head: Json) -> None:
        head = head | {"usage": None} if request.stream_usage else head
        prompts = await self._read_prompts(request)
        writers = (
            self._writer(request, index, prompts[index // request.n])
            for index in range(len(prompts) * request.n)
        )
        choices = await asyncio.to_thread(lambda: [*writers]) if request.echo else [*writers]
        options = {**request.options, "prompt_logprobs": False}
        lists_tokens = request.logprobs or request.return_token_ids
        async with self._model.astream(request.prompts, **options) as stream:
            async for events in limits.bounded(
                self._metrics.watch(stream, exchange.started), request.logprobs
            ):
                # Nothing is sent before the first event, so that a refusal can have its status.
                if not exchange.streaming:
                    await _open(exchange, head, choices)
                chunks = (
                    choice.chunk(event)
                    for event in events
                    if event.index is not None  # else a beam that may yet lose
                    for choice in [choices[event.prompt_index * request.n + event.index]]
                    if choice.has_news(event) or event.finish_reason or lists_tokens
                )
                await exchange.send_events(head | {"choices": [chunk]} for chunk in chunks)
            generations: list[Generation] = await stream.result()
        if request.options.get("prompt_logprobs"):  # all that they found was what scoring had left
            generations = [replace(generation, cached_tokens=0) for generation in generations]
        self._metrics.count_prompts(generations)
        usage = head | {"choices": [], "usage": _usage(generations)}
        await exchange.send_events([usage] if request.stream_usage else [], last=DONE)

    async def _read_prompts(self, request: CompletionRequest) -> list[Generation]:
        """A stream's events do not have the prompts' tokens and scores, so those come first."""
        has_offsets = request.logprobs and not request.chat
        if not (request.prompt_logprobs or request.return_token_ids or has_offsets):
            return [Generation([], [], 0, 0)] * len(request.prompts)
        options = {name: request.options[name] for name in request.options.keys() & _PROMPT_OPTIONS}
        return list(await self._model.agenerate(request.prompts, max_tokens=0, **options))


def servable(
    request: CompletionRequest, fields: Json, model: "umbel.LanguageModel"
) -> CompletionRequest:
    """The request with OpenAI's defaults, if this server and its model can answer it."""
    limits.check_prompts(request.prompts)
    limits.check_sizes(fields, request.options, len(request.prompts))
    limits.check_echo(request)
    limits.check_dry(request.prompts, request.options)
    if model.info.encoder_layers:
        limits.check_encoder_inputs(request.prompts)
    if request.echo and request.logprobs and model.info.encoder_layers:
        raise FieldError(
            "echo",
            "echo with logprobs scores the prompt, which an encoder-decoder model does not "
            "predict. Leave either out.",
        )
    name = request.options.get("adapter")
    adapter = model.adapters.get(name) if isinstance(name, str) else None
    if request.chat and not (adapter or model.info).has_chat_template:
        raise FieldError(
            "messages",
            "The model has no chat template, so it cannot take messages. Use /v1/completions, "
            "or start the server with --chat-template.",
        )
    limits.check_scored_prompts(request, model.encode)
    defaults = {"max_tokens": None if request.chat else _COMPLETION_TOKENS}
    return request._replace(
        options=defaults | with_temperature(request.options, model.info.model_defaults)
    )


async def _open(exchange: Exchange, head: Json, choices: list[ChoiceWriter]) -> None:
    await exchange.send_events([])
    for choice in choices:
        is_slow = choice.request.echo  # it spells out the whole prompt
        if opening := await asyncio.to_thread(choice.opening) if is_slow else choice.opening():
            ids = {} if choice.index else _prompt_ids(choice.request, choice.prompt)
            await exchange.send_events([head | {"choices": [opening]} | ids])


def _prompt_ids(request: CompletionRequest, prompt: Generation) -> Json:
    """As in vLLM, a chat has them once, beside its choices, and a completion has them in each."""
    is_wanted = request.chat and request.return_token_ids
    return {"prompt_token_ids": prompt.prompt_tokens} if is_wanted else {}


def _usage(generations: Sequence[Generation]) -> Json:
    read = sum(len(generation.prompt_tokens) for generation in generations)
    completions = [each for generation in generations for each in generation.completions]
    written, thought = (
        sum(map(token_count, completions)),
        sum(c.reasoning_tokens for c in completions),
    )
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(g.cached_tokens for g in generations)},
        "completion_tokens_details": {"reasoning_tokens": thought},
    }
