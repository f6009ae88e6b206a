"""The user's handle on a token sequence and its next logits."""

import threading
import weakref
from operator import index
from typing import Self

from umbel.decoding.scoring import Snapshot
from umbel.errors import OptionError
from umbel.protocols import Row


class Branch:
    """A sequence that the model has read. Made by `prefill` and `fork`, grown by `advance`."""

    _family_lock = threading.Lock()

    def __init__(self, model: object, snapshot: Snapshot, parent: "Branch | None" = None) -> None:
        self._model = model  # which it keeps alive, and alone can use it
        self._snapshot: Snapshot | None = snapshot
        # Marks, not branches: a descendant must not keep its ancestors' pages alive.
        self._lineage: tuple[object, ...] = (*(parent._lineage if parent else ()), object())
        self._family: weakref.WeakSet[Branch] = parent._family if parent else weakref.WeakSet()
        with self._family_lock:
            self._family.add(self)

    @property
    def tokens(self) -> list[int]:
        """All ids so far, the prompt's included."""
        return list(self._state(self._model).prompt.tokens)

    @property
    def logits(self) -> Row:
        """A copy of the raw float32 logits for the next token: [vocabulary]."""
        return self._state(self._model).logits.copy()

    def fork(self, n: int = 1) -> list["Branch"]:
        """`n` branches that share everything so far. This one stays usable."""
        if isinstance(n, bool) or not hasattr(n, "__index__") or index(n) < 0:
            raise OptionError(f"fork({n!r}): n should be a whole number, 0 or more.")
        snapshot = self._state(self._model)
        return [Branch(self._model, snapshot, self) for _ in range(n)]

    def release(self) -> None:
        """Give up this branch's share of the cache. Calling it again does nothing."""
        self._snapshot = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Release this branch and all its descendants."""
        with self._family_lock:
            family = list(self._family)
        for branch in family:
            if self._lineage[-1] in branch._lineage:
                branch.release()

    def __repr__(self) -> str:
        state = f"{len(self._snapshot.prompt.tokens)} tokens" if self._snapshot else "released"
        return f"<Branch: {state}>"

    def _state(self, model: object) -> Snapshot:
        snapshot = self._snapshot
        if snapshot is None:
            raise OptionError("The branch was released. Fork it first to keep a copy.")
        if model is not self._model:
            raise OptionError("The branch belongs to another model. Pass its tokens instead.")
        return snapshot
