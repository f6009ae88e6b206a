"""Rows to their results, in order, with the engine kept full."""

import math
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeAlias

from umbel.decoding.randomness import prompt_seed
from umbel.errors import CapacityError, CheckpointError, DeviceMemoryError, OptionError
from umbel.jobs.reading.rows import RowData, Unreadable
from umbel.jobs.recipe import Recipe
from umbel.openai_api.completions import CompletionRequest
from umbel.results import Generation

if TYPE_CHECKING:
    from umbel.api.language_model import LanguageModel

Record: TypeAlias = dict[str, Any]
_Asked: TypeAlias = CompletionRequest | str  # a row's request, or why it has none

CONCURRENCY = 128  # rows; they leave half of an engine's step for reading the next prompts
_LOOKAHEAD = 16  # times as many may be finished and wait for a slow one before them
# Any other error is the engine's or the machine's: it ends the job, and a later run does the row.
_ROW_ERRORS = (OptionError, CapacityError, CheckpointError)


def rehearse(model: "LanguageModel", recipe: Recipe) -> None:
    """Raises what would otherwise be the error of every row, such as a bad grammar's."""
    prompt = recipe.framed("a")
    prompt = [0] if isinstance(prompt, str) else model.encode(prompt)[:1]
    if recipe.labels:
        model.score(prompt, recipe.labels, **recipe.options)
    else:
        model.generate(prompt, **{**recipe.options, "n": 1, "max_tokens": 0, "min_tokens": 0})


def weight(options: dict[str, Any], concurrency: int) -> int:
    """A row's share of 2 * `concurrency`. With many samples each, fewer rows fill the engine."""
    sequences = options.get("width") or options.get("n")
    return min(max(sequences, 2) if isinstance(sequences, int) else 2, max(concurrency, 2))


def answers(
    model: "LanguageModel",
    recipe: Recipe,
    seed: int,
    rows: Iterable[tuple[int, RowData]],
    concurrency: int = CONCURRENCY,
) -> Iterator[Record]:
    """A row starts whenever another ends. If this is left early, close the model to stop them."""
    waiting: deque[Future[Record]] = deque()
    freed: SimpleQueue[int] = SimpleQueue()
    room = 2 * concurrency

    def run(result: Future[Record], row: tuple[int, RowData], request: _Asked, share: int) -> None:
        number, fields = row
        try:
            answer = _answer(model, request, recipe.labels, prompt_seed(seed, number))
            answer.pop("cached_tokens", None)  # it depends on what ran before
            given = None if isinstance(fields, Unreadable) else fields
            result.set_result({"row": number, **answer, "input": given})
        except BaseException as error:
            result.set_exception(error)
        freed.put(share)

    for row in rows:
        request = _request(recipe, row[1])
        share = weight({} if isinstance(request, str) else request.options, concurrency)
        while room < share:
            room += freed.get()
        room -= share
        waiting.append(Future())
        # Not a pool: the tokenizers library keeps a growing cache for as long as a thread lives.
        threading.Thread(target=run, args=(waiting[-1], row, request, share)).start()
        while waiting and (waiting[0].done() or len(waiting) > _LOOKAHEAD * concurrency):
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


def _request(recipe: Recipe, fields: RowData) -> _Asked:
    try:
        return fields.reason if isinstance(fields, Unreadable) else recipe.request(fields)
    except OptionError as error:
        return str(error)


def _answer(model: "LanguageModel", request: _Asked, labels: list[str], seed: int) -> Record:
    if isinstance(request, str):
        return {"error": request}
    try:
        if labels:
            return _classified(model, request, labels) | {"seed": seed}
        return _generated(model, request, seed).to_dict()
    except DeviceMemoryError:  # a CapacityError, but not this row's
        raise
    except _ROW_ERRORS as error:
        return {"error": str(error)}


def _generated(model: "LanguageModel", request: CompletionRequest, seed: int) -> Generation:
    """The first prompt's generation, with the completions of all the prompts in order."""
    made: list[Generation] = model.generate(request.prompts, **{"seed": seed, **request.options})
    completions = []
    for prompt, each in zip(request.prompts, made, strict=True):
        echo = prompt if request.echo else ""
        echo = echo if isinstance(echo, str) else model.tokenizer.decode(each.prompt_tokens)
        completions += [replace(c, text=echo + c.text) for c in request.kept(each.completions)]
    return replace(made[0], completions=completions)


def _classified(model: "LanguageModel", request: CompletionRequest, labels: list[str]) -> Record:
    (scored,) = model.score(request.prompts, labels, **request.options)
    best = max(scored.completions, key=lambda completion: completion.score)
    shares = [math.exp(completion.score - best.score) for completion in scored.completions]
    result = scored.to_dict()
    for completion, share in zip(result["completions"], shares, strict=True):
        completion["probability"] = share / math.fsum(shares)
    return {"label": best.text, **result}
