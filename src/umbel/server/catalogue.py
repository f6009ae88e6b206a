"""What a request's `model` can name: the model itself, or one of its adapters."""

import time

import umbel
from umbel.openai_api.fields import Json, with_adapter


class Catalogue:
    def __init__(self, model: "umbel.LanguageModel", name: str | None) -> None:
        self._model, self._name = model, name or model.info.source
        self._created = int(time.time())

    def cards(self) -> list[Json]:
        """The base comes first."""
        adapters = [
            self._card(name, info.has_chat_template) | {"parent": self._name}
            for name, info in self._model.adapters.items()
        ]
        return [self._card(self._name, self._model.info.has_chat_template), *adapters]

    def card(self, name: str) -> Json:
        name = self.name_for(self.resolved({"model": name}))
        return next(card for card in self.cards() if card["id"] == name)

    def resolved(self, fields: Json) -> Json:
        """The request's fields, with the `adapter` that its `model` stands for."""
        return with_adapter(fields, (self._name, self._model.info.source), self._model.adapters)

    def name_for(self, options: Json) -> str:
        """What an answer calls the model."""
        return str(options.get("adapter") or self._name)

    def _card(self, name: str, chat: bool) -> Json:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "umbel"}
        return card | {"max_model_len": self._model.context_length, "chat": chat}
