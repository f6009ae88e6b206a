"""The next token of a sequence, or its best candidates: by the back end wherever it can."""

from umbel.decoding import rows
from umbel.decoding.continuation import Continuation
from umbel.decoding.draws import next_draw
from umbel.decoding.randomness import gumbel_noise
from umbel.decoding.readings import check_finite
from umbel.protocols import Candidate, Query, Reading


class Choice:
    """A query for a sequence's next logits, and what to make of the reading."""

    def __init__(self, text: Continuation, *, key: int = 0, count: int = 0) -> None:
        """Without a `count`, one token is drawn. With one, that many are listed, best first:
        by edited log-probability at temperature 0, and else as draws without replacement."""
        task = text.task
        self._text, self._count = text, min(count, task.vocab_size)
        self._draw = next_draw(text, key)
        length = len(task.prompt.tokens) + len(text.tokens)
        position, top = length - 1 - task.window.start(length), task.options.top_logprobs
        if rows.needs_row(task.options) or (count and self._draw.temperature > 0):
            self.query = Query(position, top=top, keep_row=True)
        else:
            self.query = Query(position, self._draw, top=top, ranked=self._count)

    def allows(self, token: int) -> bool:
        mask = self._draw.allowed
        return mask is None or bool(mask[token // 8] >> token % 8 & 1)

    def candidates(self, reading: Reading) -> list[Candidate]:
        """Empty if every token is banned."""
        check_finite(reading)
        if reading.row is None:
            drawn = [] if reading.token is None else [(reading.token, 0.0, reading.logprob)]
            return drawn or list(reading.ranked)
        if self._draw.temperature > 0:
            ids, logprobs = rows.distribution(reading.row, self._draw, self._text)
            values = logprobs + gumbel_noise(self._draw.key, ids)
        else:
            shift = reading.log_normaliser if self._count else 0.0
            ids, values = rows.edited(reading.row - shift, self._draw, self._text)
        return rows.best(ids, values, self._count or 1, reading)
