"""Between a runner's flat arrays and lists of sequences, which are easier to write and to read."""

from array import array
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from umbel.protocols import (
    Batch,
    Edits,
    History,
    LogitsRequest,
    LogitsResult,
    PageTables,
    SamplingBatch,
    SamplingParams,
    Sequences,
)


class Span(NamedTuple):
    """`tokens[start:]` are its rows. `source` is a span too."""

    tokens: tuple
    start: int
    pages: tuple
    source: "Span | None" = None


def ints(values):
    return np.array(values, np.int32)


def tables_of(lengths, tables):
    return PageTables.of(lengths, [array("i", pages) for pages in tables])


def sequences_of(rows):
    """From (new tokens, the first one's position, pages)."""
    lengths = [start + len(tokens) for tokens, start, _ in rows]
    return Sequences.of([row[0] for row in rows], tables_of(lengths, [row[2] for row in rows]))


def batch_of(spans, logit_rows, copies=()):
    """Each source is encoded."""

    def flat(spans):
        return sequences_of([(s.tokens[s.start :], s.start, s.pages) for s in spans])

    sources = [span.source for span in spans if span.source]
    return Batch(
        flat(spans),
        ints(logit_rows),
        ints(copies).reshape(-1, 2),
        lambda: [History(s.tokens, s.source.tokens if s.source else ()) for s in spans],
        flat(sources).tables if sources else None,
        flat(dict.fromkeys(sources)) if sources else None,
    )


def split(values, starts):
    return [tuple(values[a:b].tolist()) for a, b in pairwise(starts)]


class Seen(NamedTuple):
    """A batch, as it was while it ran."""

    spans: list
    logit_rows: list
    copies: list
    encode: list

    @classmethod
    def of(cls, batch):
        own, sources, inputs, spans = batch.sequences, batch.sources, batch.encode, []
        rows, pages = split(own.tokens, own.starts), split(own.tables.pages, own.tables.starts)
        for i, (tokens, source) in enumerate(batch.histories()):
            start = len(tokens) - len(rows[i])
            assert (tokens[start:], len(tokens)) == (rows[i], own.tables.lengths[i])
            assert len(source) == (sources.lengths[i] if sources else 0)
            held = sources and Span(source, 0, split(sources.pages, sources.starts)[i])
            spans.append(Span(tokens, start, pages[i], held))
        positions = [at for span in spans for at in range(span.start, len(span.tokens))]
        assert own.positions.tolist() == positions
        encode = inputs and zip(
            split(inputs.tokens, inputs.starts),
            split(inputs.tables.pages, inputs.tables.starts),
            strict=True,
        )
        return cls(spans, batch.logit_rows.tolist(), batch.copies.tolist(), list(encode or ()))


def asking(seed=0, step=0, *, target=-1, output=None, banned=(), mask=None, prompt=(), **params):
    """A request for position 0. `output` has a count for each token."""
    counts = array("i", output or ()), array("i", (output or {}).values())
    edits = Edits(*counts, array("i", banned), mask) if output or banned or mask else None
    params = SamplingParams(prompt_tokens=array("i", prompt), **params)
    return LogitsRequest(0, params, seed, step, target, edits)


def results_of(logits, requests, rows=None):
    _, *columns = zip(*requests, strict=True)
    output = logits.sample(SamplingBatch(rows or [0] * len(requests), *columns))
    return [LogitsResult(*fields) for fields in zip(*output, strict=True)]
