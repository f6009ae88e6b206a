"""Refuses a model whose weights alone cannot fit. The sizes are floors, so none is refused wrongly."""

from collections.abc import Collection
from math import prod

from umbel import host
from umbel.errors import CapacityError, CheckpointError
from umbel.model.ops import Parameter

# Widest first. Every 32 integers have a scale of 16 bits.
_BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8.5, "int4": 4.5}
_INTEGERS = "int8", "int4"
_COMFORTABLE = 0.85  # of the memory: the cache and the work need the rest


def weight_bytes(parameters: Collection[Parameter], dtype: str) -> int:
    """Without the padding that a back end adds."""
    return int(sum(prod(each.shape) * _BITS[each.precision_in(dtype)] for each in parameters)) // 8


def check_memory(
    source: str,
    parameters: Collection[Parameter],
    dtype: str,
    *,
    quantises: bool,
    ranks: int = 1,
    gpu: tuple[str, int] | None = None,
) -> None:
    """`gpu` is its name and its free bytes. Without one, the weights go to the host."""
    sizes = {each: weight_bytes(parameters, each) // ranks for each in (dtype, *_BITS)}
    memory = gpu[1] if gpu else host.memory_bytes()
    if sizes[dtype] <= memory or sizes[dtype] <= (
        most := memory + (0 if gpu else host.swap_bytes())
    ):
        return
    choices = [each for each in _BITS if (quantises and not gpu) or each not in _INTEGERS]
    limits = _COMFORTABLE * memory, memory, most
    if fits := next((each for limit in limits for each in choices if sizes[each] <= limit), None):
        where = ", on the native back end" * (fits in _INTEGERS)
        way_out = f"They would fit with dtype={fits!r} ({_shown(sizes[fits])}){where}."
    else:
        others = 'device="cpu", tensor_parallel or ' if quantises else 'device="cpu" or '
        way_out = (
            f"Even {choices[-1]} takes {_shown(sizes[choices[-1]])}: "
            f"use {others if gpu else ''}a smaller model."
        )
    swap = f" and {_shown(most - memory)} of swap" * (most > memory)
    room = f"{gpu[0]} has {_shown(memory)} free" if gpu else f"the memory here is {_shown(memory)}"
    raise (CapacityError if gpu else CheckpointError)(
        f"The weights of {source} take {_shown(sizes[dtype])} in {dtype}"
        f"{' on each rank' * (ranks > 1)}, and {room}{swap}. {way_out}"
    )


def _shown(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
