"""Runs in llama.cpp's environment. Each line of JSON that it reads gets one in reply."""

import json
import sys

import llama_cpp

for line in sys.stdin:
    path, overrides, texts = json.loads(line)
    model = llama_cpp.Llama(path, vocab_only=True, verbose=False, kv_overrides=overrides or None)
    ids = [model.tokenize(text.encode(), special=True) for text in texts]
    vocabulary = model._model.vocab
    ends = [i for i in range(model.n_vocab()) if llama_cpp.llama_vocab_is_eog(vocabulary, i)]
    print(json.dumps([ids, ends]), flush=True)
