"""Answers to /v1/responses."""

import umbel
from umbel.openai_api.fields import Json
from umbel.openai_api.responses import (
    ResponseRequest,
    named_as_in_responses,
    read_response_request,
)
from umbel.server import limits
from umbel.server.catalogue import Catalogue
from umbel.server.completions import servable
from umbel.server.exchange import Exchange
from umbel.server.metrics import Metrics
from umbel.server.response_events import ResponseWriter
from umbel.server.trials import GrammarTrials


class Responses:
    def __init__(
        self,
        model: "umbel.LanguageModel",
        catalogue: Catalogue,
        metrics: Metrics,
        trials: GrammarTrials,
    ) -> None:
        self._model, self._catalogue = model, catalogue
        self._metrics, self._trials = metrics, trials

    async def answer(self, exchange: Exchange) -> None:
        """An answer that is not streamed is the one that ends the stream, so the two agree."""
        request = await exchange.read(self._read)
        chat, name = request.chat, self._catalogue.name_for(request.chat.options)
        writer = ResponseWriter(request, name, self._model.tokenizer)
        exchange.failure_events = writer.failure
        options = await self._trials.passed(chat.options)
        async with self._model.astream(chat.prompts[0], **options) as stream:
            batches = self._metrics.watch(stream, exchange.started)
            async for events in limits.bounded(batches, chat.logprobs, limits.RESPONSE_LOGPROBS):
                # Nothing is sent before the first event, so that a refusal can have its status.
                if chat.stream and not exchange.streaming:
                    await exchange.send_events(writer.opening())
                kept = (event for event in events if event.index is not None)  # not a mere beam
                news = [each for event in kept for each in writer.step(event)]
                if chat.stream:
                    await exchange.send_events(news)
            generation: umbel.Generation = await stream.result()
        self._metrics.count_prompts([generation])
        news = list(writer.closing(generation))
        if chat.stream:
            await exchange.send_events(news, last=b"")
        else:
            await exchange.send_json(lambda: news[-1]["response"])

    def _read(self, fields: Json) -> ResponseRequest:
        request = read_response_request(self._catalogue.resolved(fields))
        with named_as_in_responses():
            chat = servable(request.chat, request.chat_fields, self._model)
        defaults = self._model.info.model_defaults if chat.options.get("model_defaults") else {}
        used = {name: (defaults | chat.options).get(name, 1) for name in ("temperature", "top_p")}
        return request._replace(chat=chat, settings=request.settings | used)
