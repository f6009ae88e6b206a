"""Decode steps under torch.compile, with a static shape each. On CUDA they replay as graphs."""

import threading
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch

from umbel.backends.pytorch.devices import is_out_of_memory
from umbel.backends.pytorch.layout import Shape
from umbel.errors import OptionError

# From a step's shape, its numbers, and the weights and caches, to logits.
Forward: TypeAlias = Callable[[Shape, torch.Tensor, list[torch.Tensor]], torch.Tensor]
_Compiled: TypeAlias = Callable[..., torch.Tensor]

MAX_SHAPES = 32
_one_at_a_time = threading.Lock()  # a process can trace, or capture, only one graph at once


class _Graph(NamedTuple):
    graph: "torch.cuda.CUDAGraph"
    numbers: torch.Tensor
    logits: torch.Tensor


class CompiledSteps:
    """Graphs are captured here and not by mode="reduce-overhead", which checks every guard before
    each replay and keeps its graphs in the state of one thread."""

    def __init__(self) -> None:
        self.functions: dict[Shape, _Compiled] = {}
        self._graphs: dict[Shape, _Graph] = {}
        self._stream: torch.cuda.Stream | None = None

    def takes(self, shape: Shape) -> bool:
        return shape.bucketed and (shape in self.functions or len(self.functions) < MAX_SHAPES)

    def run(
        self, forward: Forward, shape: Shape, numbers: torch.Tensor, state: list[torch.Tensor]
    ) -> torch.Tensor:
        """The result is valid until the next call."""
        if shape not in self.functions:
            with _one_at_a_time:
                self.functions[shape] = _compile(forward, shape, numbers, state)
        if not numbers.is_cuda:
            return self.functions[shape](numbers, *state)
        if shape not in self._graphs:
            with _one_at_a_time:
                self._graphs[shape] = self._capture(self.functions[shape], numbers.clone(), state)
        graph = self._graphs[shape]
        graph.numbers.copy_(numbers)
        graph.graph.replay()
        return graph.logits

    def forget_addresses(self) -> None:
        """For when the weights have moved. What was compiled still holds."""
        self._graphs.clear()

    def _capture(
        self, function: _Compiled, numbers: torch.Tensor, state: list[torch.Tensor]
    ) -> _Graph:
        # One graph runs at a time and its logits are read before the next, so all share memory.
        # For that they must also share the stream that they are captured on.
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        if self._stream is None:
            self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        # Libraries set themselves up for each new stream, which they cannot do during a capture.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function(numbers, *state)
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # thread_local lets other threads, such as a training loop's, go on using the GPU.
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            logits = function(numbers, *state)
        return _Graph(graph, numbers, logits)


def _compile(
    forward: Forward, shape: Shape, numbers: torch.Tensor, state: list[torch.Tensor]
) -> _Compiled:
    """The forward pass is first recorded as plain operations. So the compiler meets none of its
    Python, and each shape is a function of its own, which no limit on recompiling applies to."""
    from torch._dynamo.exc import TorchDynamoException
    from torch.fx.experimental.proxy_tensor import make_fx

    def step(*tensors: torch.Tensor) -> torch.Tensor:
        return forward(shape, tensors[0], list(tensors[1:]))

    recorded = make_fx(step, tracing_mode="fake")(numbers, *state)
    function: _Compiled = torch.compile(recorded.forward, fullgraph=True, dynamic=False)
    try:
        function(numbers, *state)  # a step can be repeated: it writes the same to the same slots
    except TorchDynamoException as error:
        inner = getattr(error, "inner_exception", error)
        if is_out_of_memory(inner):
            raise inner from None
        cause = str(inner).partition("\n")[0]
        raise OptionError(
            f"compile=True: torch.compile failed ({cause}). It needs a C++ compiler, and on CUDA "
            "Triton. Install them, or leave compile out."
        ) from error
    return function
