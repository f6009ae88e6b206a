"""The tokenizer that a GGUF file's metadata describes."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from umbel.checkpoints.gguf.splitting import RULE_OF_ARCHITECTURE, RULES, Rule
from umbel.checkpoints.gguf.vocabulary import TokenTable, TokenType
from umbel.checkpoints.tokenizer_files import TokenizerFiles, without_stderr
from umbel.errors import CheckpointError, warn
from umbel.text.json_tokenizer import JsonTokenizer
from umbel.text.tokenizer import Tokenizer

_WAY_OUT = "Name the original model with the tokenizer option (tokenizer= or --tokenizer)."


class _MisfitError(Exception):
    pass


def read_tokenizer(metadata: Mapping[str, Any], origin: Path) -> TokenizerFiles:
    vocabulary = TokenTable.read(metadata, origin)
    try:
        tokenizer = _build(vocabulary, origin)
    except _MisfitError as error:
        raise CheckpointError(
            f"The tokenizer in {origin} is damaged: {error}. {_WAY_OUT}"
        ) from None
    eos, bos = vocabulary.id_of("eos"), vocabulary.id_of("bos")
    template = _chat_template(vocabulary, adds_bos=tokenizer.encode("a")[:1] == [bos])
    return TokenizerFiles(origin, tokenizer, vocabulary.named_tokens, eos, bos, template)


def _chat_template(vocabulary: TokenTable, *, adds_bos: bool) -> str | None:
    """llama.cpp starts a chat with BOS too, so exporters take that out of the template."""
    if not (source := vocabulary.chat_template) or not adds_bos:
        return source or None
    has_bos = "bos_token" in source or vocabulary.named_tokens["bos_token"] in source
    return source if has_bos else "{{ bos_token }}" + source


def _build(vocabulary: TokenTable, origin: Path) -> Tokenizer:
    if vocabulary.model in ("none", "no_vocab") or not vocabulary.tokens:
        raise CheckpointError(f"{origin} has no tokenizer. {_WAY_OUT}")
    if "gemma4" in (vocabulary.model, vocabulary.pre):  # Ollama calls the model llama
        return _gemma4(vocabulary)
    if vocabulary.model == "gpt2":
        return _byte_level(vocabulary, _rule(vocabulary, origin))
    if vocabulary.model == "llama":
        return _sentencepiece(vocabulary)
    raise CheckpointError(
        f"{origin} has a tokenizer of the kind {vocabulary.model[:80]!r} (tokenizer.ggml.model), "
        f"but Umbel reads only gpt2, llama and gemma4. {_WAY_OUT}"
    )


def _rule(vocabulary: TokenTable, origin: Path) -> Rule:
    name = vocabulary.pre
    if name in ("", "default"):
        name = RULE_OF_ARCHITECTURE.get(vocabulary.architecture, "default")
    if name == "default":
        warn(
            f"{origin} does not say how its tokenizer splits a text, so some texts will get "
            f"tokens that the model was not trained on. {_WAY_OUT}"
        )
    if name not in RULES:
        raise CheckpointError(
            f"{origin} splits text by the rule {name[:80]!r} (tokenizer.ggml.pre), which Umbel "
            f"does not know. {_WAY_OUT}"
        )
    return RULES[name]


def _byte_level(vocabulary: TokenTable, rule: Rule) -> Tokenizer:
    ids = _ids_by_text(vocabulary)
    inner = _bpe(ids, vocabulary.merges, ignore_merges=rule.ignore_merges)
    if vocabulary.nfc:
        inner.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    inner.decoder = decoders.ByteLevel()
    return _finished(inner, ids, vocabulary, *_frame(vocabulary, add_bos=rule.add_bos))


def _gemma4(vocabulary: TokenTable) -> Tokenizer:
    """Merges of characters, with no splitting."""
    ids = _ids_by_text(vocabulary)
    inner = _bpe(ids, vocabulary.merges, byte_fallback=True)
    inner.normalizer = normalizers.Replace(" ", "▁")
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    with_bos = vocabulary.model_copy(update={"add_bos_token": None})  # early files wrongly say no
    return _finished(inner, ids, vocabulary, *_frame(with_bos, add_bos=True))


def _sentencepiece(vocabulary: TokenTable) -> Tokenizer:
    from umbel.text.scored_tokenizer import ScoredTokenizer  # only these pay for the import

    texts, scores = vocabulary.tokens, vocabulary.scores
    specials, added = vocabulary.ids(TokenType.CONTROL), vocabulary.ids(TokenType.USER_DEFINED)
    # Phi-3's marks take the white space after them, and its files do not say so.
    marks = [*specials, *added] if vocabulary.architecture == "phi3" else []
    try:
        return ScoredTokenizer(
            texts,
            np.zeros(len(texts)) if scores is None else scores,
            vocabulary.kinds,
            unknown=vocabulary.id_of("unknown") or 0,
            frame=_frame(vocabulary, add_bos=True),
            adds_leading_space=vocabulary.add_space_prefix,
            strips_right={i for i in marks if texts[i] not in ("<unk>", "<s>", "<|endoftext|>")},
        )
    except (RuntimeError, ValueError) as error:
        raise _MisfitError(f"SentencePiece refuses its tokens ({str(error)[:200]})") from None


def _ids_by_text(vocabulary: TokenTable) -> dict[str, int]:
    texts = vocabulary.tokens
    used = np.flatnonzero(vocabulary.kinds != TokenType.UNUSED).tolist()
    ids = dict(zip(map(texts.__getitem__, used), used, strict=True))
    if len(ids) < len(used):
        [(text, count)] = Counter(texts[token] for token in used).most_common(1)
        raise _MisfitError(f"it has the token {text[:80]!r} {count} times")
    return ids


def _bpe(ids: dict[str, int], merges: list[str] | None, **options: Any) -> tokenizers.Tokenizer:
    if merges is None:
        raise _MisfitError("it has no tokenizer.ggml.merges")
    halves = iter(" ".join(merges).split(" ") if merges else ())  # one call splits them all
    try:
        with without_stderr():
            pairs = list(zip(halves, halves, strict=True))
            return tokenizers.Tokenizer(tokenizers.models.BPE(ids, pairs, **options))
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library raises nothing narrower, and panics too
        for merge in merges:
            pair = merge.split(" ")
            if len(pair) != 2 or not ids.keys() >= {*pair, "".join(pair)}:
                reason = f"the merge {merge[:80]!r} is not two of its tokens that make a third"
                raise _MisfitError(reason) from None
        raise _MisfitError(str(error)) from None


def _frame(vocabulary: TokenTable, *, add_bos: bool) -> tuple[list[int], list[int]]:
    """The tokens before a text, and after it. `add_bos` holds where the file does not say."""

    def mark(role: str, wanted: bool | None, usual: bool) -> list[int]:
        token = vocabulary.id_of(role)
        if wanted and token is None:
            raise _MisfitError(f"it sets add_{role}_token, but has no {role}_token_id")
        return [token] if token is not None and (usual if wanted is None else wanted) else []

    before = mark("bos", vocabulary.add_bos_token, usual=add_bos)
    return before, mark("eos", vocabulary.add_eos_token, usual=False)


def _finished(
    inner: tokenizers.Tokenizer,
    ids: dict[str, int],
    vocabulary: TokenTable,
    before: list[int],
    after: list[int],
) -> Tokenizer:
    for kind in TokenType.CONTROL, TokenType.USER_DEFINED:
        texts = [vocabulary.tokens[token] for token in vocabulary.ids(kind)]
        special = kind == TokenType.CONTROL
        inner.add_tokens([AddedToken(text, normalized=False, special=special) for text in texts])
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*map(str, before), "$A", *map(str, after)],
        special_tokens=[(str(token), token) for token in {*before, *after}],
    )
    return JsonTokenizer(inner, ids.values())
