"""The tensors of a safetensors file."""

import json
import os
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from umbel.checkpoints.tensor_file import TensorFile
from umbel.errors import CheckpointError
from umbel.model.weights import HELD_AS, Tensor

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# The others are parts of quantised weights. Floats of 8 bits are read as their bytes.
_READ_AS = HELD_AS | {"I8": np.int8, "I32": np.int32, "I64": np.int64}
_READ_AS |= dict.fromkeys(("U8", "F8_E4M3", "F8_E8M0"), np.uint8)


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The library only checks the file, since its slices read the whole tensor."""
    file = TensorFile(path)
    try:
        with safe_open(path, framework="numpy"):
            pass
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror or error}.") from None
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is cut off or is not a safetensors file ({error}). {file.remedy}"
        ) from None
    length = int.from_bytes(os.pread(file.descriptor, 8, 0), "little")
    header, tensors = json.loads(os.pread(file.descriptor, length, 8)), {}
    header.pop("__metadata__", None)
    for name, entry in header.items():
        offset, dtype = entry["data_offsets"][0], _DTYPES.get(entry["dtype"], entry["dtype"])
        held_as = _READ_AS.get(dtype, np.void)  # any other type is refused before it is read
        tensors[name] = file.tensor(8 + length + offset, tuple(entry["shape"]), dtype, held_as)
    return tensors
