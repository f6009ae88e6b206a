"""Rows to their results, in order, with the engine kept full."""

import json
import math
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from umbel.decoding.randomness import prompt_seed
from umbel.errors import CapacityError, CheckpointError, DeviceMemoryError, OptionError
from umbel.jobs.openai_lines import is_openai_line
from umbel.jobs.reading.rows import RowData, Unreadable, checked
from umbel.jobs.recipe import Recipe
from umbel.openai_api.completions import CompletionRequest
from umbel.openai_api.fields import as_overflow
from umbel.results import Completion, Generation

if TYPE_CHECKING:
    from umbel.api.language_model import LanguageModel

Record: TypeAlias = dict[str, Any]
_Asked: TypeAlias = CompletionRequest | str  # a row's request, or why it has none

CONCURRENCY = 128  # rows; they leave half of an engine's step for reading the next prompts
_LOOKAHEAD = 16  # times as many may be finished and wait for a slow one before them
_HELD_BYTES = 64 * 2**20  # of the rows that are not written yet, as they are in memory
# Any other error is the engine's or the machine's: it ends the job, and a later run does the row.
ROW_ERRORS = (OptionError, CapacityError, CheckpointError)


class _Started(NamedTuple):
    number: int
    fields: RowData
    size: int
    request: _Asked
    seed: int
    outcome: Future[Any]  # a generation for each prompt, or the reason why the row has none


def rehearse(model: "LanguageModel", recipe: Recipe) -> None:
    """Raises what would otherwise be the error of every row, such as a bad grammar's."""
    prompt = recipe.framed("a", dict.fromkeys(recipe.filled, "a"))
    if recipe.needs_messages:
        prompt = [{"role": "user", "content": "a"}] if isinstance(prompt, str) else prompt
        if recipe.options.get("continue_final_message"):
            prompt = [*prompt, {"role": "assistant", "content": ""}]
    else:
        adapter = recipe.options.get("adapter")  # which may have the only chat template
        prompt = [0] if isinstance(prompt, str) else model.encode(prompt, adapter=adapter)[:1]
    if recipe.scores:
        model.score(prompt, recipe.labels or ["a"], **recipe.options)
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
    waiting: deque[_Started] = deque()
    freed: SimpleQueue[int] = SimpleQueue()
    room, held = 2 * concurrency, 0
    for number, fields in rows:
        request, labels = _request(recipe, fields)
        share = weight({} if isinstance(request, str) else request.options, concurrency)
        while room < share:
            room += freed.get()
        room -= share
        seed_of_row, size = prompt_seed(seed, number), _size(fields)
        outcome = _submit(model, request, labels, seed_of_row)
        outcome.add_done_callback(partial(lambda share, _: freed.put(share), share))
        waiting.append(_Started(number, fields, size, request, seed_of_row, outcome))
        held += size
        while waiting and (
            waiting[0].outcome.done()
            or len(waiting) > _LOOKAHEAD * concurrency
            or held > _HELD_BYTES
        ):
            held -= waiting[0].size
            yield _record(model, waiting.popleft(), recipe)
    while waiting:
        yield _record(model, waiting.popleft(), recipe)


def _request(recipe: Recipe, fields: RowData) -> tuple[_Asked, list[str]]:
    """And the labels to score, if any."""
    if isinstance(fields, Unreadable):
        return fields.reason, []
    try:
        return recipe.request(fields), recipe.labels_of(fields)
    except OptionError as error:
        return str(error), []


def _size(value: object) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sys.getsizeof(value) + sum(map(_size, inner))


def _submit(model: "LanguageModel", request: _Asked, labels: list[str], seed: int) -> Future[Any]:
    if isinstance(request, str):
        return _refused(request)
    try:
        if labels:
            return model.submit_score(request.prompts, labels, **request.options)
        return model.submit(request.prompts, **{"seed": seed, **request.options})
    except ROW_ERRORS as error:
        return _refused(str(error))  # and not the error, whose frames hold the row's tokens


def _refused(reason: str) -> Future[str]:
    outcome: Future[str] = Future()
    outcome.set_result(reason)
    return outcome


def _record(model: "LanguageModel", row: _Started, recipe: Recipe) -> Record:
    try:
        made = row.outcome.result()
    except DeviceMemoryError:  # a CapacityError, but not this row's
        raise
    except ROW_ERRORS as error:
        made = str(error)
    answer: Record
    if isinstance(made, str) or isinstance(row.request, str):
        overflow = is_openai_line(row.fields) and as_overflow(made)
        answer = {"error": overflow or made}
    elif recipe.scores:
        answer = _classified(made[0], numbered=bool(recipe.score_columns)) | {"seed": row.seed}
    else:
        generation = _generated(model, row.request, made)
        has_schema = row.request.options.get("json_schema") is not None
        answer = _with_parsed(generation) if has_schema else generation.to_dict()
    answer.pop("cached_tokens", None)  # it depends on what ran before
    given = None if isinstance(row.fields, Unreadable) else row.fields
    return {"row": row.number, **answer, "input": given}


def _generated(
    model: "LanguageModel", request: CompletionRequest, made: list[Generation]
) -> Generation:
    """The first prompt's generation, with the completions of all the prompts in order."""
    completions = []
    for prompt, each in zip(request.prompts, made, strict=True):
        echo = prompt if request.echo else ""
        if not isinstance(echo, str):
            healed = [] if each.healed_token is None else [each.healed_token]
            echo = model.tokenizer.decode(each.prompt_tokens + healed)
        completions += [replace(c, text=echo + c.text) for c in request.kept(each.completions)]
    return replace(made[0], completions=completions)


def _with_parsed(generation: Generation) -> Record:
    result, values = generation.to_dict(), list(map(_parsed, generation.completions))
    for completion, value in zip(result["completions"], values, strict=True):
        completion["parsed"] = value
    return {"text": result["text"], "parsed": values[0], **result}


def _parsed(completion: Completion) -> Any:
    """None if the JSON is cut short, or could not be written out again."""
    try:
        value = json.loads(completion.content)
    except (ValueError, RecursionError):
        return None
    is_cut = completion.finish_reason == "length" or completion.stop_string is not None
    if is_cut and completion.content[-1].isdigit():  # 12 is JSON, and so is the start of 123
        return None
    return None if isinstance(checked({"": value}, ""), Unreadable) else value


def _classified(scored: Generation, *, numbered: bool) -> Record:
    index, best = max(enumerate(scored.completions), key=lambda pair: pair[1].score)
    shares = [math.exp(completion.score - best.score) for completion in scored.completions]
    result = scored.to_dict()
    for completion, share in zip(result["completions"], shares, strict=True):
        completion["probability"] = share / math.fsum(shares)
    return {"label": best.text, **({"label_index": index} if numbered else {}), **result}
