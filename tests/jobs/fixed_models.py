"""Models whose files hold the same values on any machine, and with any version of a library.

records/models.json has each one's JSON files, its tensors' shapes, and its hashes.
"""

import hashlib
import json
import math
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

RECORDS = Path(__file__).with_name("records")
MODELS = json.loads((RECORDS / "models.json").read_text())


def write(name, folder):
    """Returns the options that load it from the folder."""
    folder.mkdir()
    for file in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(RECORDS / file, folder)
    model = MODELS[name]
    _write_files(MODELS[model.get("base", name)]["files"], folder)
    options = {"tokenizer": str(folder)}
    if "base" in model:
        (folder / "lora").mkdir()
        _write_files(model["files"], folder / "lora")
        options["adapter"] = str(folder / "lora" / next(iter(model["files"])))
    return options


def _write_files(files, folder):
    for name, contents in files.items():
        tensors = {key: _values(key, shape) for key, shape in contents.get("tensors", {}).items()}
        if name.endswith(".json"):
            (folder / name).write_text(json.dumps(contents))
        elif name.endswith(".safetensors"):
            save_file(tensors, folder / name)
        else:
            import torch

            state = {key: torch.from_numpy(values) for key, values in tensors.items()}
            torch.save({"model": state, **contents["fields"]}, folder / name)


def _values(name, shape):
    """Sixteenths, so that merging an adapter rounds nothing."""
    noise = np.frombuffer(hashlib.shake_128(name.encode()).digest(math.prod(shape)), np.int8)
    return ((noise >> 4).astype(np.float32) / 16).reshape(shape)
