"""Which tokens start and end a text. Fine-tuning often tells only some of a model's files."""

from typing import NamedTuple

from umbel.checkpoints.families import GENERATION_CONFIG
from umbel.checkpoints.families.base import TokenIds
from umbel.checkpoints.files import read_fields
from umbel.checkpoints.saved import SavedModel
from umbel.checkpoints.tokenizer_files import TokenizerFiles


class OutputRules(NamedTuple):
    """What an encoder-decoder's settings demand of every output."""

    first: int | None = None
    last: int | None = None  # of one that reaches its length limit
    banned: tuple[int, ...] = ()


class SpecialIds:
    def __init__(self, saved: SavedModel, text: TokenizerFiles, vocab_size: int) -> None:
        self._saved, self._text, self._vocab_size = saved, text, vocab_size
        folder = saved.adapter_folder
        self._adapter = read_fields(folder / GENERATION_CONFIG, TokenIds) if folder else TokenIds()
        self._settings = self._adapter, saved.token_ids, saved.config  # best first

    def ends(self) -> tuple[int, ...]:
        """The model's, and then those that an adapter's settings and the tokenizer name."""
        saved, text = self._saved, self._text
        own = self._known(saved.token_ids.eos_token_id, saved.config.eos_token_id)
        is_named = "eos_token" in text.named_tokens  # else it is a guess from a token's spelling
        others = self._known(self._adapter.eos_token_id)
        others += self._known(text.eos_token_id) if is_named or not own else []
        return (*own, *(token for token in dict.fromkeys(others) if token not in own))

    def prompt_start(self) -> int | None:
        saved, tokenizer = self._saved, self._text.tokenizer
        return self._first(
            *(settings.bos_token_id for settings in self._settings),
            tokenizer.token_for(saved.start_text) if saved.start_text else None,
            self._text.bos_token_id,
            list(tokenizer.special_tokens),
        )

    def decoder_start(self) -> int | None:
        return self._first(*(settings.decoder_start_token_id for settings in self._settings), 0)

    def output_rules(self) -> OutputRules:
        """From one file alone, since leaving a rule out of it is the way to turn that off."""
        given = next((each for each in self._settings if each.model_fields_set), TokenIds())
        words = [word[0] for word in given.bad_words_ids or () if len(word) == 1]
        return OutputRules(
            first=self._first(given.forced_bos_token_id),
            last=min(self._known(given.forced_eos_token_id), default=None),
            banned=tuple(token for token in self._known(words) if token not in self.ends()),
        )

    def _known(self, *choices: int | list[int] | None) -> list[int]:
        """A config that leaves its family's default ids in place may point past the vocabulary."""
        lists = ([ids] if isinstance(ids, int) else ids or [] for ids in choices)
        known = ([i for i in ids if 0 <= i < self._vocab_size] for ids in lists)
        return next(filter(None, known), [])

    def _first(self, *choices: int | list[int] | None) -> int | None:
        return next(iter(self._known(*choices)), None)
