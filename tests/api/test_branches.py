import numpy as np
import pytest

import umbel
from tests.support import reference, tiny
from tests.support.spy import Spy
from umbel import OptionError

PROMPT = tiny.random_ids(40)


def test_forks_grow_apart_in_one_batch(lm):
    root = lm.prefill(PROMPT)
    a, b, c = root.fork(3)
    spy = Spy(lm)
    logprobs = lm.advance([a, b, c], [[216], np.array([216, 36]), []])
    assert spy.rows == [3]
    assert (root.tokens, a.tokens, b.tokens, c.tokens) == (
        PROMPT,
        [*PROMPT, 216],
        [*PROMPT, 216, 36],
        PROMPT,
    )
    expected = [reference.log_softmax(root.logits)[216], reference.log_softmax(a.logits)[36]]
    assert logprobs == [pytest.approx(each, abs=1e-6) for each in (expected[:1], expected, [])]
    assert b.logits.dtype == np.float32
    assert np.array_equal(b.logits, lm.prefill(b.tokens).logits)


def test_a_branch_is_a_prompt_and_is_not_changed_by_it(lm):
    root = lm.prefill(PROMPT)
    root.logits[:] = 0
    result = lm.generate([root, PROMPT], n=3, seed=[1, 1], max_tokens=9)
    assert result[0].completions == result[1].completions
    assert result[0].cached_tokens == 39
    assert root.tokens == PROMPT
    assert root.logits.any()


def test_pages_come_back_on_release_on_collection_and_on_leaving_with(lm):
    spy = Spy(lm)
    with lm.prefill(PROMPT) as root:
        a, b, c = root.fork(3)
        (grandchild,) = a.fork()
        lm.advance([a, b, c, grandchild], [[1], [2], [3], [4]])
        assert spy.settled_pages().held == 6
        a.release()
        a.release()
        assert spy.settled_pages().held == 5
        del b
        assert spy.settled_pages().held == 4
        with c.fork()[0]:
            pass
        assert c.tokens[-1] == 3
    assert spy.settled_pages().held == 0
    with pytest.raises(OptionError, match="released"):
        grandchild.fork()


def test_more_branches_than_the_cache_holds(llama_folder, lm):
    small = umbel.load(llama_folder, cache_memory="100KB")
    assert small.info.cache_tokens == 96
    results = []
    for model in small, lm:
        branches = model.prefill([tiny.random_ids(50, seed) for seed in range(6)])
        for token in range(3):
            model.advance(branches, [[token] * 9] * 6)
        results.append([branch.logits for branch in branches])
    assert np.array_equal(*results)


def test_a_refused_advance_changes_nothing(lm, shared_model):
    a, b = lm.prefill(PROMPT).fork(2)
    for branches, tokens, words in [
        ([a, b], [[1], [-1]], "-1"),
        ([a, b], [[1]], "2 lists"),
        ([a, b], [1, 2], "list of token ids"),
        ([a, a], [[1], [2]], "twice"),
        (a, [1], "list of branches"),
        ([a, b], [[1], [1] * 300], "340 tokens.*320"),
        ([a, shared_model.prefill("a")], [[1], [1]], "another model"),
    ]:
        with pytest.raises(OptionError, match=words):
            lm.advance(branches, tokens)
    assert a.tokens == b.tokens == PROMPT
    with pytest.raises(OptionError, match="temperature"):
        lm.prefill("a", temperature=1)
    with pytest.raises(OptionError, match="fork"):
        a.fork(1.5)
