"""The playground's own endpoint. A tree needs what OpenAI's chunks lack: token ids, and the beams
that lose."""

from typing import Any

import umbel
from umbel.openai_api.fields import OPTIONS, Json, RequestBody, options_of, with_temperature
from umbel.server import limits
from umbel.server.catalogue import Catalogue
from umbel.server.choices import finite, generated
from umbel.server.exchange import DONE, Exchange
from umbel.server.metrics import Metrics
from umbel.server.trials import GrammarTrials


class _GrowBody(RequestBody):
    prompt: str = ""
    chat: bool = False  # the prompt is a user's turn
    path: list[int] = []  # noqa: RUF012 - the tokens from the prompt to where the branches start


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
        """Events of `steps`, and at last one of the `completions`."""
        prompt, options = await exchange.read(self._request)
        async with self._model.astream(prompt, **await self._trials.passed(options)) as stream:
            async for events in limits.bounded(
                self._metrics.watch(stream, exchange.started), logprobs=True
            ):
                # A beam search ends by sending its best again, whole.
                new = (e for e in events if e.index is None or "width" not in options)
                await exchange.send_events([{"steps": list(map(self._step, new))}])
            generation: umbel.Generation = await stream.result()
        self._metrics.count_prompts([generation])
        completions = [
            {"tokens": [p.token for p in generated(c)], "score": finite(c.score)}
            for c in generation.completions
        ]
        summary = {
            "completions": completions,
            "seed": str(generation.seed),  # JavaScript's numbers stop at 53 bits
            "prompt_tokens": len(generation.prompt_tokens),
            "cached_tokens": generation.cached_tokens,
        }
        await exchange.send_events([summary], last=DONE)

    def _request(self, fields: Json) -> tuple[Any, Json]:
        fields = self._catalogue.resolved(fields)
        given = _GrowBody.parse(fields, OPTIONS)
        options = with_temperature(options_of(fields), self._model.info.model_defaults)
        limits.check_sizes(fields, options, 1)
        limits.check_prompts([given.prompt])
        limits.check_dry([given.prompt, given.path or ""], options)
        if self._model.info.encoder_layers:
            limits.check_encoder_inputs([given.prompt])
        prompt: Any = [{"role": "user", "content": given.prompt}] if given.chat else given.prompt
        if not given.path:
            return prompt, options
        adapter = options.get("adapter")  # which may have a chat template of its own
        if options.get("token_healing") is True:  # the path starts by spelling the token again
            ends = {"eos_token_id": options.get("eos_token_id"), "adapter": adapter}
            root = self._model.generate(prompt, max_tokens=0, token_healing=True, **ends)
            return root.prompt_tokens + given.path, options | {"token_healing": False}
        if not self._model.info.encoder_layers:
            return self._model.encode(prompt, adapter=adapter) + given.path, options
        # The path is the decoder's, and no part of the input.
        branch = self._model.prefill(prompt, adapter=adapter)
        self._model.advance([branch], [given.path])
        return branch, options

    def _step(self, event: umbel.Event) -> Json:
        def token(id: int, logprob: float) -> Json:
            # As bytes, since a token can be part of a character.
            data = list(self._model.tokenizer.token_bytes(id))
            return {"id": id, "bytes": data, "logprob": finite(logprob)} | self._marks(id)

        tokens = [
            token(id, logprob or 0.0) | {"top": [token(a.id, a.logprob) for a in top]}
            for id, logprob, top in generated(event)
        ]
        return {"branch": event.branch, "parent": event.parent, "tokens": tokens}

    def _marks(self, token: int) -> Json:
        if token in self._model.eos_token_ids:
            return {"special": True, "end": True}
        return {"special": True} if token in self._model.tokenizer.special_tokens else {}
