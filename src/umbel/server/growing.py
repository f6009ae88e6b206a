"""The playground's own endpoint. A tree needs what OpenAI's chunks lack: token ids, and the beams
that lose."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import umbel
from umbel.api.async_stream import outcome_of
from umbel.compatibility import TAKES
from umbel.openai_api.fields import (
    OPTIONS,
    FieldError,
    Json,
    RequestBody,
    options_of,
    with_temperature,
)
from umbel.options import CONSTRAINTS, Options
from umbel.protocols import Row
from umbel.server import limits
from umbel.server.catalogue import Catalogue
from umbel.server.choices import Position, finite, generated
from umbel.server.exchange import DONE, Exchange
from umbel.server.metrics import Metrics
from umbel.server.trials import GrammarTrials

# These decide which tokens the model reads as the prompt.
_FOR_THE_PROMPT = TAKES["prefill"] | {"token_healing", "eos_token_id", "context_length", "overflow"}


class _GrowBody(RequestBody):
    prompt: str = ""
    chat: bool = False  # the prompt is a user's turn
    system: str = ""
    path: list[int] = []  # noqa: RUF012 - the tokens from the prompt to where the branches start
    continuations: list[str] | None = None  # to score, in place of generating


class _GrowRequest(NamedTuple):
    prompt: Any
    options: Json
    path: list[int]
    continuations: list[str] | None = None


class Growing:
    def __init__(
        self,
        model: "umbel.LanguageModel",
        catalogue: Catalogue,
        metrics: Metrics,
        trials: GrammarTrials,
    ) -> None:
        self._model, self._catalogue = model, catalogue
        self._metrics, self._trials = metrics, trials

    async def grow(self, exchange: Exchange) -> None:
        """Events of `steps`, the first with the `opening`, and at last one of the `completions`."""
        request = await exchange.read(self._request)
        request = request._replace(options=await self._trials.passed(request.options))
        method = self._generate if request.continuations is None else self._score
        generation, skipped = await method(exchange, request)
        self._metrics.count_prompts([generation])
        completions = [
            {
                "tokens": [p.token for p in generated(c)[skipped:]],
                "score": finite(c.score),
                "finish_reason": c.finish_reason,
            }
            for c in generation.completions
        ]
        summary = {
            "completions": completions,
            "seed": str(generation.seed),  # JavaScript's numbers stop at 53 bits
            "prompt_tokens": len(generation.prompt_tokens),
            "cached_tokens": generation.cached_tokens,
        }
        await exchange.send_events([summary], last=DONE)

    def _request(self, fields: Json) -> _GrowRequest:
        fields = self._catalogue.resolved(fields)
        given, options = _GrowBody.parse(fields, OPTIONS), options_of(fields)
        if given.continuations is None:
            options = with_temperature(options, self._model.info.model_defaults)
        elif given.path:
            raise FieldError("path", "path is for generating. Leave it out, or continuations.")
        else:
            limits.check_continuations(given.continuations)
        if given.system and not given.chat:
            raise FieldError("system", "system is for a chat. Set chat, or leave it out.")
        if not all(0 <= token < self._model.vocab_size for token in given.path):
            raise FieldError("path", "path has an id that is no token of this model.")
        turns = [{"role": "system", "content": given.system}] if given.system else []
        prompt = [*turns, {"role": "user", "content": given.prompt}] if given.chat else given.prompt
        limits.check_sizes(fields, options, 1)
        limits.check_prompts([prompt])
        limits.check_dry([prompt, given.path], options)
        if self._model.info.encoder_layers:
            limits.check_encoder_inputs([prompt])
        return _GrowRequest(prompt, options, given.path, given.continuations)

    async def _score(
        self, exchange: Exchange, request: _GrowRequest
    ) -> tuple[umbel.Generation, int]:
        prompt, options, _, continuations = request
        start = partial(self._model.submit_score, prompt, continuations, **options)
        generation: umbel.Generation = await outcome_of(start)

        def event() -> Json:
            ends, scored = self._end_tokens(options), map(generated, generation.completions)
            steps = [self._step(i, None, tokens, ends) for i, tokens in enumerate(scored)]
            return {"opening": self._opening(request, generation.prompt_tokens), "steps": steps}

        await exchange.send_events([await asyncio.to_thread(event)])
        return generation, 0

    async def _generate(
        self, exchange: Exchange, request: _GrowRequest
    ) -> tuple[umbel.Generation, int]:
        """With how many of each completion's tokens only retrace the path."""
        reading = {k: v for k, v in request.options.items() if k in _FOR_THE_PROMPT}
        read = (await self._model.agenerate(request.prompt, max_tokens=0, **reading)).prompt_tokens
        head = {"opening": await asyncio.to_thread(self._opening, request, read)}
        prompt, options, retraced, _ = await asyncio.to_thread(self._along_path, request, read)
        ends = self._end_tokens(options)
        depths: dict[int | None, int] = {None: 0}  # by branch
        async with self._model.astream(prompt, **options) as stream:
            async for events in limits.bounded(
                self._metrics.watch(stream, exchange.started), logprobs=True
            ):
                steps = []
                # A beam search ends by sending its best again, whole.
                for event in (e for e in events if e.index is None or "width" not in options):
                    depth, tokens = depths.get(event.branch, depths[event.parent]), generated(event)
                    depths[event.branch] = depth + len(tokens)
                    if new := tokens[max(len(retraced) - depth, 0) :]:
                        steps.append(self._step(event.branch, event.parent, new, ends))
                await exchange.send_events([head | {"steps": steps}])
                head = {}
            return await stream.result(), len(retraced)

    def _along_path(self, request: _GrowRequest, read: list[int]) -> _GrowRequest:
        """The path as part of the prompt or, if it must be generated again, still as the path."""
        prompt, options, path, _ = request
        has_encoder = bool(self._model.info.encoder_layers)
        if not path:
            return request
        if options.keys() & CONSTRAINTS:  # which follows only the tokens that are generated
            follow = partial(_follow, path, 1 if has_encoder else len(read))
            options = options | {"processors": [follow]}
            if (most := Options.parse(options).max_tokens) is not None:
                options["max_tokens"] = most + len(path)
            return _GrowRequest(prompt, options, path)
        if has_encoder:
            # The path is the decoder's, and not the input's.
            branch = self._model.prefill(prompt, adapter=options.get("adapter"))
            self._model.advance([branch], [path])
            return _GrowRequest(branch, options, [])
        # A healed token is not among those that were read: the path spells it again.
        unhealed = {name: value for name, value in options.items() if name != "token_healing"}
        return _GrowRequest(read + path, unhealed, [])

    def _opening(self, request: _GrowRequest, read: list[int]) -> Json:
        """How the tree's text joins the prompt's. Healing and scoring can leave the end of a prompt
        unread, and the first tokens then spell that `overlap`."""
        model, tokenizer = self._model, self._model.tokenizer
        continues = isinstance(request.prompt, str) and not model.info.encoder_layers
        overlap = b""
        if continues and (request.continuations or request.options.get("token_healing")):
            whole, shorter = (
                b"".join(map(tokenizer.token_bytes, tokens))
                for tokens in (model.encode(request.prompt), read)
            )
            overlap = whole.removeprefix(shorter)
        return {
            "continues": continues,
            "overlap": overlap.decode(errors="replace"),
            "adds_space": tokenizer.opens_text([] if model.info.encoder_layers else read),
        }

    def _end_tokens(self, options: Json) -> Sequence[int]:
        """An adapter can bring more of its own."""
        return self._model.adapters.get(options.get("adapter", ""), self._model).eos_token_ids

    def _step(
        self, branch: int, parent: int | None, positions: Sequence[Position], ends: Sequence[int]
    ) -> Json:
        def token(id: int, logprob: float) -> Json:
            # As bytes, since a token can be part of a character.
            data = list(self._model.tokenizer.token_bytes(id))
            return {"id": id, "bytes": data, "logprob": finite(logprob)} | self._marks(id, ends)

        tokens = [
            token(id, logprob or 0.0) | {"top": [token(a.id, a.logprob) for a in top]}
            for id, logprob, top in positions
        ]
        return {"branch": branch, "parent": parent, "tokens": tokens}

    def _marks(self, token: int, ends: Sequence[int]) -> Json:
        if token in ends:
            return {"special": True, "end": True}
        return {"special": True} if token in self._model.tokenizer.special_tokens else {}


def _follow(path: list[int], start: int, tokens: list[int], logits: Row) -> Row:
    """A processor that leaves no choice along a path, which begins after `start` tokens."""
    if len(tokens) - start >= len(path):
        return logits
    token = path[len(tokens) - start]
    if logits[token] == -np.inf:
        raise FieldError("path", "path has a token that the constraint bars.", "barred")
    only = np.full_like(logits, -np.inf)
    only[token] = logits[token]
    return only
