"""Refuses a model whose weights alone cannot fit. Sizes are floors, so no refusal is wrong."""

from collections.abc import Collection
from math import prod

from umbel import host
from umbel.errors import CapacityError, CheckpointError, warn
from umbel.model.ops import Parameter

# Widest first. Every 32 integers have a scale of 16 bits.
_BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8.5, "int4": 4.5}
_COMFORTABLE = 0.85  # of the memory: the cache and the work need the rest


def weight_bytes(parameters: Collection[Parameter], dtype: str) -> int:
    """Without the padding that a back end adds."""
    return int(sum(prod(each.shape) * _BITS[each.precision_in(dtype)] for each in parameters)) // 8


def check_memory(
    source: str,
    parameters: Collection[Parameter],
    dtype: str,
    *,
    gpu: tuple[str, int] | None = None,
    ranks: int = 1,
    falls_back: bool = False,
    warns: bool = True,
) -> None:
    """`gpu` is its name and its free bytes. Without one, the weights go to the host."""
    size = weight_bytes(parameters, dtype) // ranks
    memory = gpu[1] if gpu else host.memory_bytes()
    if size <= memory:
        return
    room = f"{gpu[0]} has {_shown(memory)} free" if gpu else f"the memory here is {_shown(memory)}"
    problem = (
        f"The weights of {source} take {_shown(size)} in {dtype}{' on each rank' * (ranks > 1)}, "
        f"and {room}"
    )
    quantises = not (gpu or falls_back or ranks > 1)  # only the native back end does
    choices = [each for each in _BITS if quantises or "float" in each]
    way_out = _way_out({each: weight_bytes(parameters, each) // ranks for each in choices}, memory)
    if gpu:
        others = "device='cpu'" if falls_back else "device='cpu' and tensor_parallel"
        raise CapacityError(f"{problem}. {way_out} See also {others}.")
    if size > memory + host.swap_bytes():
        raise CheckpointError(f"{problem}. {way_out}")
    if warns:
        warn(f"{problem}, so they will be swapped, which is very slow. {way_out}")


def _way_out(sizes: dict[str, int], memory: int) -> str:
    """The widest dtype that leaves some room, or else that fits at all."""
    for limit in _COMFORTABLE * memory, memory:
        for dtype, size in sizes.items():
            if size <= limit:
                return f"They would fit with dtype={dtype!r} ({_shown(size)})."
    dtype = min(sizes, key=sizes.__getitem__)
    return f"No dtype fits, since {dtype} takes {_shown(sizes[dtype])}: use a smaller model."


def _shown(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
