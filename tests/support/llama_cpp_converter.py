"""Runs llama.cpp's converter many times in one process, since its imports are slow.

The arguments are its script, and a JSON list of its command lines. It knows vocabularies by their
hashes, so it is handed the tiny one.
"""

import json
import logging
import runpy
import sys
from pathlib import Path

sys.path.insert(0, str(Path(script := sys.argv[1]).parent))
converter = runpy.run_path(script)

from tests.support.gguf_files import add_keys, vocabulary  # noqa: E402 - with the script's gguf

# It then reads config.json itself. Its transformers is older than the one that wrote the file.
sys.modules["conversion.base"].AutoConfig = None


def with_tiny_vocabulary(kind):
    kind.set_vocab = lambda self: add_keys(self.gguf_writer, vocabulary())
    for each in kind.__subclasses__():
        with_tiny_vocabulary(each)


logging.disable(logging.WARNING)
for arguments in json.loads(sys.argv[2]):
    config = json.loads(Path(arguments[0], "config.json").read_text())
    converter["get_model_class"](config["architectures"][0])  # which imports it
    with_tiny_vocabulary(converter["ModelBase"])
    sys.argv[1:] = arguments
    converter["main"]()
