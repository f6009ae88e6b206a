"""From a request's options to its sequences' next tokens.

The runner draws them wherever it can. For what it lacks, it returns whole rows of logits, and the
same draw is finished here in NumPy.
"""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from umbel.decoding import filters
from umbel.decoding.constraints import allowed
from umbel.decoding.continuation import Continuation
from umbel.decoding.filters import Kept, Scores, entmax
from umbel.decoding.masks import in_both, unpacked
from umbel.decoding.randomness import gumbel_noise, noise_key
from umbel.decoding.task import Task
from umbel.errors import CheckpointError, OptionError
from umbel.options import CONSTRAINTS
from umbel.protocols import (
    NO_TOKEN,
    Candidate,
    Edits,
    LogitsRequest,
    LogitsResult,
    SamplingParams,
    Top,
)

Ids: TypeAlias = NDArray[np.intp]

_BANNING = (
    "logit_bias",
    "no_repeat_ngram",
    "bad_words",
    "token_healing",
    "processors",
    "min_tokens",
    "never_end",
    *CONSTRAINTS,
    "tools",
)
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty", "dry_multiplier"
_ONLY_IN_NUMPY = {"top_n_sigma", "typical_p", "entmax"}
_HUGE = float(np.finfo(np.float32).max)


class Sampler:
    def __init__(self, task: Task, candidates: int = 0) -> None:
        """It draws one token for a sequence or, for a beam search, lists so many `candidates`."""
        options, self._task = task.options, task
        self.params = _params(task, candidates)
        rare = candidates > 0 or not _ONLY_IN_NUMPY.isdisjoint(options.filters)
        self._reports_processed = options.logprobs_mode == "processed" and not _draws_raw(task)
        self.needs_row = (
            bool(options.processors)
            or self._reports_processed
            or (rare and options.effective_temperature > 0)
        )
        self._asked = replace(self.params, keep_row=True) if self.needs_row else self.params
        self._end_tokens = array("i", task.end_tokens)
        self._ends_from = math.inf if options.never_end else options.min_tokens
        heals = task.prompt.healed is not None
        self._edited_until = math.inf if task.bad_words else max(self._ends_from, heals)

    def request(self, text: Continuation, seed: int = 0) -> LogitsRequest:
        """For the token that follows `text`."""
        step, params, edits = len(text.tokens), self._asked, None
        position = self._task.position_after(step)
        if step in text.forced_by_step:
            return self._task.scoring(position, text.forced_by_step[step])
        if text.counts or text.ngrams or text.constraint or step < self._edited_until:
            edits = self._edits(text)
        if text.repeats and (penalties := text.repeats.penalties()):
            # As a bias for this one draw, which every runner's own sampler can apply.
            bias = params.logit_bias
            lowered = {token: bias.get(token, 0) - amount for token, amount in penalties.items()}
            params = replace(params, logit_bias={**bias, **lowered})
        return LogitsRequest(position, params, seed, step, NO_TOKEN, edits)

    def drawn(
        self, text: Continuation, request: LogitsRequest, result: LogitsResult
    ) -> tuple[int, float, Top]:
        """The token, with the log-probability and the alternatives to report."""
        if result.token != NO_TOKEN and request.target == NO_TOKEN:
            return result.token, result.logprob, result.top
        key = noise_key(request.seed, request.step)
        candidates, top = self.candidates(text, request, result, key)
        for token, _, logprob in candidates:
            return token, logprob, top
        raise dead_end(self._task)

    def candidates(
        self, text: Continuation, request: LogitsRequest, result: LogitsResult, key: int
    ) -> tuple[Sequence[Candidate], Top]:
        """Best first: by edited log-probability at temperature 0, and else as draws without
        replacement, with the noise of `key`. Empty if every token is banned. With them come the
        alternatives to report."""
        check_finite(result)
        if (forced := request.target) != NO_TOKEN:  # it is certain, so its log-probability is 0
            noise = gumbel_noise(key, np.array([forced])).item() if self.params.temperature else 0
            if self._task.options.logprobs_mode == "processed":
                return [(forced, noise, 0.0)], result.top and [(forced, 0.0)]
            return [(forced, noise, result.logprob)], result.top
        if result.row is None:
            return result.candidates, result.top
        params = request.params
        shift = result.log_normaliser if params.candidates and not params.temperature else 0.0
        ids, values = self._edited(result.row - shift, request, text)
        if not len(ids):
            return [], ()
        if params.temperature > 0:
            ids, logprobs = self._distribution(ids, values)
            values = logprobs + gumbel_noise(key, ids)
        elif self._reports_processed:
            logprobs = filters.log_softmax(values)
        best, top = _highest(values, params.candidates or 1), result.top
        if self._reports_processed:
            reported = logprobs[best]
            likeliest = _highest(logprobs, len(top)) if top else best[:0]
            top = list(zip(ids[likeliest].tolist(), logprobs[likeliest].tolist(), strict=True))
        else:
            reported = result.row[ids[best]].astype(np.float64) - result.log_normaliser
        columns = ids[best].tolist(), values[best].tolist(), reported.tolist()
        return list(zip(*columns, strict=True)), top

    def _edits(self, text: Continuation) -> Edits:
        banned = text.ngrams.repeats() if text.ngrams else array("i")
        if len(text.tokens) < self._ends_from:
            banned += self._end_tokens
        mask = allowed(text.constraint, self._task.end_tokens) if text.constraint else None
        spared = None
        if not text.tokens and (healed := self._task.prompt.healed):
            mask = mask or healed.extensions  # a constraint already starts with its text
            spared = healed.token  # the prompt had it, so it is no new repeat or bad word
            banned = array("i", (token for token in banned if token != spared))
        if text.bad_words:
            mask = in_both(mask, text.bad_words.mask(spared))
        if text.counts:
            return Edits(text.counts.tokens, text.counts.counts, banned, mask)
        return Edits(banned=banned, allowed=mask)

    def _edited(
        self, row: NDArray[np.float32], request: LogitsRequest, text: Continuation
    ) -> tuple[Ids, Scores]:
        """The tokens that the edits and the processors leave, and their values."""
        params, edits, values = request.params, request.edits or Edits(), row.astype(np.float64)
        seen, penalty = params.penalised(edits), params.repetition_penalty
        values[seen] *= np.where(values[seen] > 0, 1 / penalty, penalty)
        np.add.at(values, *params.biases(edits))
        banned = values == -np.inf
        if mask := edits.allowed or params.allowed:
            banned |= ~unpacked(mask, len(row))
        logits = np.where(banned, -np.inf, values.clip(-_HUGE, _HUGE)).astype(np.float32)
        for processor in self._task.options.processors:
            tokens = [*self._task.prompt.tokens, *text.tokens]
            logits = _checked(processor(tokens, logits), len(row))
        ids = np.flatnonzero(~banned & (logits > -np.inf))  # a processor cannot lift a ban
        return ids, logits[ids].astype(np.float64)

    def _distribution(self, ids: Ids, scores: Scores) -> tuple[Ids, Scores]:
        """The tokens that the filters leave, and their log-probabilities."""
        params, options = self.params, self._task.options
        scores = (scores - scores.max()) / min(max(params.temperature, 1 / _HUGE), _HUGE)
        steps: list[tuple[Callable[[Scores, Any], Kept], float, bool]] = [
            (filters.top_n_sigma, options.top_n_sigma, options.top_n_sigma > 0),
            (filters.top_k, params.top_k, 0 < params.top_k < len(ids)),
            (filters.top_p, params.top_p, params.top_p < 1),
            (filters.min_p, params.min_p, params.min_p > 0),
            (filters.typical_p, options.typical_p, 0 < options.typical_p < 1),
        ]
        for keep, setting, on in steps:
            if on:
                kept = keep(scores, setting)
                ids, scores = ids[kept], scores[kept]
        if options.entmax is None:
            return ids, filters.log_softmax(scores)
        probabilities = entmax(scores, options.entmax)
        return ids[probabilities > 0], np.log(probabilities[probabilities > 0])


def check_finite(result: LogitsResult) -> None:
    if not math.isfinite(result.log_normaliser):
        raise CheckpointError(
            "The model's logits are not finite: its weights hold NaN or overflow. "
            'Try dtype="float32", or an earlier checkpoint.'
        )


def logprob_of(result: LogitsResult) -> float:
    check_finite(result)
    return result.logprob


def dead_end(task: Task) -> OptionError:
    causes = " and ".join(name for name in task.options.in_use if name in _BANNING)
    return OptionError(f"Every token is banned by {causes}. Loosen that, so that one is left.")


def _highest(values: Scores, count: int) -> Ids:
    """Their places, best first. Ties go to the lowest."""
    if count == 1:
        return np.array([values.argmax()])
    kept = np.flatnonzero(filters.top_k(values, count))
    return kept[np.argsort(-values[kept], kind="stable")[:count]]


def _draws_raw(task: Task) -> bool:
    """Whether nothing changes the model's own distribution, so that the runner can report it."""
    options = task.options
    is_edited = task.spellable or any(name in options.in_use for name in _BANNING + _PENALTIES)
    temperature = options.effective_temperature
    return not is_edited and (temperature == 0 or (temperature == 1 and not options.filters))


def _params(task: Task, candidates: int) -> SamplingParams:
    options = task.options
    # Rounded first, so that a tenth of 50,000 is not 5,001.
    share = math.ceil(round((options.top_fraction or 1) * task.vocab_size, 6))
    return SamplingParams(
        temperature=options.effective_temperature,
        top_k=max(min(options.top_k, share) if options.top_k > 0 else share, 1),
        top_p=options.top_p or 1.0,
        min_p=options.min_p,
        repetition_penalty=options.repetition_penalty,
        prompt_tokens=array(
            "i", set(task.prompt.tokens) if options.repetition_penalty != 1 else ()
        ),
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        logit_bias=options.logit_bias,
        allowed=task.spellable,
        top_logprobs=options.top_logprobs,
        candidates=min(candidates, task.vocab_size),
    )


def _checked(result: object, size: int) -> NDArray[np.float32]:
    try:
        with np.errstate(over="ignore"):
            logits = np.array(result, np.float32)
    except (TypeError, ValueError):
        logits = np.empty(0, np.float32)
    if logits.shape != (size,) or not (logits < np.inf).all():
        raise OptionError(
            f"Each of the processors should return {size} logits, finite or -inf, but one gave "
            f"{type(result).__name__} of shape {logits.shape}, or NaN or +inf."
        )
    return logits
