"""BART on its real weights, against transformers."""

import shutil

import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoTokenizer

import umbel
from tests.real_models.test_against_transformers import TEXT
from tests.support import oracle

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("error::umbel.UmbelWarning")]

NAME = "facebook/bart-large-cnn"
ARTICLE = (
    "The town's old iron footbridge reopened on Saturday after two years of repairs. Engineers "
    "replaced 140 of its beams, and found that the river had washed away much of the northern "
    "pier. The work cost 3.2 million pounds, twice the first estimate. Hundreds of people queued "
    "in the rain to cross it, led by Ada Finch, 94, who walked over it to school. The mayor said "
    "that shops on both banks had lost a third of their trade while it was closed, and promised "
    "an inquiry into the delay. Cyclists will be allowed on the bridge from next spring."
)
# Its generation_config.json. The lengths there count the decoder's start.
ITS_OWN = {"width": 4, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram": 3}
ITS_OWN |= {"min_tokens": 55, "max_tokens": 141}


@pytest.fixture(scope="module")
def lm():
    with umbel.load(NAME) as model:
        yield model


@pytest.fixture(scope="module")
def theirs(lm):
    return oracle.load(lm.info.folder)


def test_greedy_up_to_the_forced_end(lm, theirs):
    result = lm.generate(ARTICLE, max_tokens=20)
    ids, (ours,) = result.prompt_tokens, result.completions
    tokens = oracle.all_tokens(ours)
    assert tokens == oracle.greedy(
        theirs, ids, 20, num_beams=1, min_length=0, no_repeat_ngram_size=0
    )
    assert (tokens[0], tokens[-1], ours.finish_reason) == (0, 2, "length")
    expected = oracle.logprobs(theirs, [2, *ours.tokens], source=ids)[range(20), tokens]
    assert_allclose([*ours.logprobs, ours.end_logprob], expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("text", [ARTICLE, " ".join([TEXT, ARTICLE] * 3)], ids=len)
def test_beams_with_its_own_settings_on_both_back_ends(lm, theirs, text):
    ids = lm.encode(text)
    with torch.inference_mode():
        found = theirs.generate(
            torch.tensor([ids]), return_dict_in_generate=True, output_scores=True
        )
    with umbel.load(NAME, backend="torch", device="cpu") as on_torch:
        for model in lm, on_torch:
            (ours,) = model.generate(text, **ITS_OWN).completions
            assert oracle.all_tokens(ours) == found.sequences[0, 1:].tolist()
            assert ours.score == pytest.approx(found.sequences_scores.item(), abs=1e-4)


def test_its_two_tokenizer_files_and_the_mask_that_the_model_lacks(lm, tmp_path):
    from huggingface_hub import hf_hub_download

    for name in "config.json", "vocab.json", "merges.txt":
        shutil.copy(hf_hub_download(NAME, name), tmp_path)
    expected = AutoTokenizer.from_pretrained(lm.info.folder).encode(TEXT)
    assert lm.encode(TEXT) == umbel.load(NAME, tokenizer=tmp_path).encode(TEXT) == expected
    with pytest.raises(umbel.OptionError, match="'<mask>'"):
        lm.generate("The <mask> reopened.")
