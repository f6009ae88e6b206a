"""Runs in llama.cpp's environment: what its DRY and top-n-sigma make of some rows of logits."""

import ctypes
import json
import sys

import llama_cpp

path, cases = json.load(sys.stdin)
model = llama_cpp.Llama(path, vocab_only=True, verbose=False)
rows = []
for options, tokens, logits in cases:
    if "top_n_sigma" in options:
        sampler = llama_cpp.llama_sampler_init_top_n_sigma(options["top_n_sigma"])
    else:
        *numbers, last_n, texts = options.values()
        numbers.append(len(tokens) if last_n == -1 else last_n)  # its C API takes no -1
        breakers = (ctypes.c_char_p * len(texts))(*map(str.encode, texts))
        sampler = llama_cpp.llama_sampler_init_dry(
            model._model.vocab, *numbers, breakers, len(texts)
        )
    for token in tokens:
        llama_cpp.llama_sampler_accept(sampler, token)
    entries = (llama_cpp.llama_token_data * len(logits))(*((i, x, 0) for i, x in enumerate(logits)))
    row = llama_cpp.llama_token_data_array(entries, len(logits), -1, False)
    llama_cpp.llama_sampler_apply(sampler, ctypes.byref(row))
    rows.append([entry.logit for entry in sorted(entries, key=lambda entry: entry.id)])
json.dump(rows, sys.stdout)
