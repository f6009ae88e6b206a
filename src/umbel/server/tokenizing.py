"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shapes."""

from typing import Any

import umbel
from umbel.openai_api.fields import FieldError, Json, RequestBody, options_of
from umbel.openai_api.messages import conversation_of
from umbel.options import FOR_THE_TEMPLATE
from umbel.server.catalogue import Catalogue
from umbel.server.exchange import Exchange
from umbel.server.limits import check_prompts, check_sizes


class _TokenizeTextBody(RequestBody):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class _TokenizeChatBody(RequestBody):
    messages: list[Any]
    add_generation_prompt: bool = True
    add_special_tokens: bool = False
    return_token_strs: bool = False


class _DetokenizeBody(RequestBody):
    tokens: list[int]


class Tokenizing:
    def __init__(self, model: "umbel.LanguageModel", catalogue: Catalogue) -> None:
        self._model, self._tokenizer, self._catalogue = model, model.tokenizer, catalogue

    async def tokenize(self, exchange: Exchange) -> None:
        answer = await exchange.read(self._tokens)
        await exchange.send_json(lambda: answer)

    async def detokenize(self, exchange: Exchange) -> None:
        given = await exchange.read(_DetokenizeBody.parse)
        await exchange.send_json(lambda: {"prompt": self._tokenizer.decode(given.tokens)})

    async def info(self) -> Json:
        def text(token: int | None) -> str | None:
            return None if token is None else self._tokenizer.token_text(token)

        return {
            "tokenizer_class": self._tokenizer.description,
            "bos_token": text(self._model.info.bos_token_id),
            "eos_token": text(next(iter(self._model.eos_token_ids), None)),
            "pad_token": None,
            "model_max_length": self._model.context_length,
            "chat_template": self._model.chat_template,
        }

    def _tokens(self, fields: Json) -> Json:
        given: _TokenizeTextBody | _TokenizeChatBody
        if fields.get("messages") is None:
            tokens = self._of_text(given := _TokenizeTextBody.parse(fields))
        else:
            fields = self._catalogue.resolved(fields)  # an adapter may have its own template
            given = _TokenizeChatBody.parse(fields, [*FOR_THE_TEMPLATE, "adapter"])
            tokens = self._of_messages(given, fields)
        texts = list(map(self._tokenizer.token_text, tokens)) if given.return_token_strs else None
        limit = self._model.context_length
        return {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": texts}

    def _of_text(self, given: _TokenizeTextBody) -> list[int]:
        text = given.prompt
        check_prompts([text])
        if not given.add_special_tokens:
            return self._tokenizer.encode_marked(self._tokenizer.split_special(text))
        return self._model.encode(text) if text else self._tokenizer.encode("")

    def _of_messages(self, given: _TokenizeChatBody, fields: Json) -> list[int]:
        continues = bool(fields.get("continue_final_message"))
        if given.add_special_tokens:
            raise FieldError(
                "add_special_tokens", "With messages, add_special_tokens can only be false."
            )
        if not given.add_generation_prompt and not continues:
            message = "add_generation_prompt can be false only with continue_final_message."
            raise FieldError("add_generation_prompt", message)
        conversation = conversation_of(given.messages)
        check_prompts([conversation])
        check_sizes(fields, options := options_of(fields), 1)
        return self._model.encode(conversation, **options)
