"""Tells of weights that cannot fit, or that outgrow their file. Sizes are floors."""

from collections.abc import Collection, Mapping

from umbel import host
from umbel.errors import CapacityError, CheckpointError, warn
from umbel.model.ops import Parameter
from umbel.model.precision import DTYPE_BITS, bytes_in
from umbel.model.quantised import PACKED, QUANTISED
from umbel.model.weights import Weights

_COMFORTABLE = 0.85  # of the memory: the cache and the work need the rest


def weight_bytes(parameters: Collection[Parameter], dtype: str) -> int:
    return bytes_in({each: each.precision_in(dtype) for each in parameters})


def check_memory(
    source: str,
    parameters: Collection[Parameter],
    dtype: str,
    *,
    precisions: Mapping[Parameter, str] | None = None,
    gpu: tuple[str, int] | None = None,
    ranks: int = 1,
    falls_back: bool = False,
    warns: bool = True,
) -> None:
    """`gpu` is its name and its free bytes. Without one, the weights go to the host."""
    size = (bytes_in(precisions) if precisions else weight_bytes(parameters, dtype)) // ranks
    memory = gpu[1] if gpu else host.memory_bytes()
    if size <= memory:
        return
    room = f"{gpu[0]} has {_shown(memory)} free" if gpu else f"the memory here is {_shown(memory)}"
    problem = (
        f"The weights of {source} take {_shown(size)} in {dtype}{' on each rank' * (ranks > 1)}, "
        f"and {room}"
    )
    quantises = not (gpu or falls_back or ranks > 1)  # only the native back end does
    choices = [each for each in DTYPE_BITS if quantises or "float" in each]
    way_out = _way_out({each: weight_bytes(parameters, each) // ranks for each in choices}, memory)
    if gpu:
        others = "device='cpu'" if falls_back else "device='cpu' and tensor_parallel"
        raise CapacityError(f"{problem}. {way_out} See also {others}.")
    if size > memory + host.swap_bytes():
        raise CheckpointError(f"{problem}. {way_out}")
    if warns:
        warn(f"{problem}, so they will be swapped, which is very slow. {way_out}")


def warn_of_widening(source: str, weights: Weights, precisions: Mapping[Parameter, str]) -> None:
    """For quantised matrices that do not stay so, though the user named no dtype."""
    widened = {
        each: dtype
        for each, dtype in precisions.items()
        if dtype == "bfloat16" and weights[each.name].dtype in QUANTISED
    }
    if widened:
        kinds = ", ".join(sorted({weights[each.name].dtype for each in widened}))
        warn(
            f"Some weights of {source} ({kinds}) are widened to bfloat16. They take "
            f"{_shown(bytes_in(widened))}, and the whole model {_shown(bytes_in(precisions))}. "
            f"Only the native back end keeps weights quantised, in {', '.join(PACKED)}, where no "
            "adapter is merged into them."
        )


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
