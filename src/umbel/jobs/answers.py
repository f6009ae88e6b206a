"""Rows to their results, in order, with the engine kept full."""

import math
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeAlias

from umbel.decoding.randomness import prompt_seed
from umbel.errors import CapacityError, CheckpointError, DeviceMemoryError, OptionError
from umbel.jobs.reading.rows import NumberedRow, RowData, Unreadable
from umbel.jobs.recipe import Question, Recipe

if TYPE_CHECKING:
    from umbel.api.language_model import LanguageModel

Record: TypeAlias = dict[str, Any]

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
        model.generate(prompt, **recipe.options | {"n": 1, "max_tokens": 0, "min_tokens": 0})


def weight(options: dict[str, Any], concurrency: int) -> int:
    """A row's share of 2 * `concurrency`. With many samples each, fewer rows fill the engine."""
    sequences = options.get("width") or options.get("n")
    return min(max(sequences, 2) if isinstance(sequences, int) else 2, max(concurrency, 2))


def answers(
    model: "LanguageModel",
    recipe: Recipe,
    seed: int,
    rows: Iterable[NumberedRow],
    concurrency: int = CONCURRENCY,
) -> Iterator[Record]:
    """A row starts whenever another ends. If this is left early, close the model to stop them."""
    waiting: deque[Future[Record]] = deque()
    freed: SimpleQueue[int] = SimpleQueue()
    room = 2 * concurrency

    def run(result: Future[Record], row: NumberedRow, question: Question | str, share: int) -> None:
        try:
            result.set_result(_record(model, recipe, prompt_seed(seed, row[0]), *row, question))
        except BaseException as error:
            result.set_exception(error)
        freed.put(share)

    for row in rows:
        question = _question(recipe, row[1])
        share = weight({} if isinstance(question, str) else question.options, concurrency)
        while room < share:
            room += freed.get()
        room -= share
        waiting.append(Future())
        # Not a pool: the tokenizers library keeps a growing cache for as long as a thread lives.
        threading.Thread(target=run, args=(waiting[-1], row, question, share)).start()
        while waiting and (waiting[0].done() or len(waiting) > _LOOKAHEAD * concurrency):
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


def _question(recipe: Recipe, fields: RowData) -> Question | str:
    """Or why there is none."""
    try:
        return fields.reason if isinstance(fields, Unreadable) else recipe.question(fields)
    except OptionError as error:
        return str(error)


def _record(
    model: "LanguageModel",
    recipe: Recipe,
    seed: int,
    number: int,
    fields: RowData,
    question: Question | str,
) -> Record:
    result: Record
    try:
        if isinstance(question, str):
            result = {"error": question}
        elif recipe.labels:
            result = _classified(model, question, recipe.labels) | {"seed": seed}
        else:
            # In a batch of one, so that a prompt that is a list of texts is refused as such.
            (made,) = model.generate([question.prompt], **{"seed": seed} | question.options)
            result = made.to_dict()
    except DeviceMemoryError:  # a CapacityError, but not this row's
        raise
    except _ROW_ERRORS as error:
        result = {"error": str(error)}
    result.pop("cached_tokens", None)  # it depends on what ran before
    return {"row": number, **result, "input": None if isinstance(fields, Unreadable) else fields}


def _classified(model: "LanguageModel", question: Question, labels: list[str]) -> Record:
    (scored,) = model.score([question.prompt], labels, **question.options)
    best = max(scored.completions, key=lambda completion: completion.score)
    shares = [math.exp(completion.score - best.score) for completion in scored.completions]
    result = scored.to_dict()
    for completion, share in zip(result["completions"], shares, strict=True):
        completion["probability"] = share / math.fsum(shares)
    return {"label": best.text, **result}
