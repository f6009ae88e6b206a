"""What Python does for a token, counted in lines and bytes."""

import sys
import tracemalloc

import pytest

import umbel
from tests.support import tiny

OPTIONS = {"n": 8, "seed": 0, "ignore_eos": True, "speculate": 0}
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "no_repeat_ngram": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tiny.write_llama(tmp_path_factory.mktemp("long"))
    tiny.edit_json(path / "config.json", max_position_embeddings=9000)
    return path


def work_of_a_step(folder, context, options):
    """The lines that the engine's thread runs in its tenth decode step, and the bytes it takes."""
    marks, lines = [], 0

    def trace(*_):
        nonlocal lines
        lines += 1
        return trace

    with umbel.load(folder) as lm:
        engine = lm._thread.engine
        step = engine.step

        def watched():
            branches = [b for request in engine.running for b in request.branches]
            if not branches or branches[0].length != context + 10:
                return step()
            tracemalloc.start()
            sys.settrace(trace)
            step()
            sys.settrace(None)
            marks.append((lines, tracemalloc.get_traced_memory()[1]))
            return tracemalloc.stop()

        engine.step = watched
        lm.generate(tiny.random_ids(context), max_tokens=12, **OPTIONS, **options)
    (mark,) = marks
    return *mark, lm.info.backend


@pytest.mark.parametrize("options", [{}, PENALTIES])
def test_a_step_does_not_grow_with_the_context(folder, options):
    (few, small, _), (many, large, backend) = (
        work_of_a_step(folder, n, options) for n in (128, 8192)
    )
    assert 0 < many < 1.05 * few
    if backend == "native":  # PyTorch's attention takes a list of the pages that it gathers
        page_tables = 8 * 4 * 8192 // 32  # one list of the tokens would be eight times this
        assert large - small < 2 * page_tables


def test_text_is_decoded_only_when_something_needs_it(lm, monkeypatch):
    spelt, spell, steps = [], lm.tokenizer.token_bytes, []
    monkeypatch.setattr(lm.tokenizer, "token_bytes", lambda t: spelt.append(t) or spell(t))

    def watch(_, logits):
        steps.append(len(spelt))
        return logits

    options = {"max_tokens": 9, "ignore_eos": True, "processors": watch, "speculate": 0}
    lazy = lm.generate([9, 9], **options).text
    assert len(set(steps)) == 1
    steps.clear()
    assert lm.generate([9, 9], stop="never", **options).text == lazy
    assert len(set(steps)) == 9
