"""transformers, as the judge of what a model should compute."""

import torch
import transformers


def load(source, dtype="float32"):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).eval()


@torch.inference_mode()
def logprobs(model, ids):
    """[positions, vocabulary]"""
    return model(torch.tensor([ids])).logits[0].double().log_softmax(-1).numpy()


@torch.inference_mode()
def greedy(model, ids, count, **options):
    output = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long),
        max_new_tokens=count,
        do_sample=False,
        pad_token_id=0,
        **options,
    )
    return output[0, len(ids) :].tolist()


@torch.inference_mode()
def assert_same_beams(lm, model, ids, *, width, n, max_tokens, ends, **shared):
    """`shared` are options that the two name alike."""
    ours = lm.beam_search(ids, width=width, n=n, max_tokens=max_tokens, eos_token_id=ends, **shared)
    renamed = {"no_repeat_ngram": "no_repeat_ngram_size", "min_tokens": "min_new_tokens"}
    theirs = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long),
        num_beams=width,
        num_return_sequences=n,
        max_new_tokens=max_tokens,
        eos_token_id=ends,
        pad_token_id=ends[0],
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
        **{renamed.get(name, name): value for name, value in shared.items()},
    )
    lengths = (theirs.beam_indices >= 0).sum(1)
    expected = [s[len(ids) :][:k].tolist() for s, k in zip(theirs.sequences, lengths, strict=True)]
    assert [all_tokens(completion) for completion in ours.completions] == expected
    for completion, score in zip(ours.completions, theirs.sequences_scores, strict=True):
        assert abs(completion.score - score) < 1e-3
    return ours


def all_tokens(completion):
    """With the end token, as transformers returns them."""
    return completion.tokens + [completion.end_token] * (completion.end_token is not None)
