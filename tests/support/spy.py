"""Watches, and holds up, the batches of a loaded model."""

import threading

from tests.support.batches import Seen


class Spy:
    def __init__(self, model, *, pause_after=None, batch_rows=None):
        self.engine = model._thread.engine
        self.batches = []
        self.paused, self.resume = threading.Event(), threading.Event()
        self._model = model
        self._runner = self.engine.runner
        self._pause_after = pause_after
        self.limits = self._runner.limits
        if batch_rows:
            self.limits = self.limits._replace(batch_rows=batch_rows)
        self.engine.runner = self
        self.engine.shared.clock = lambda: 0.0  # so that steps do not depend on the machine

    def run(self, batch):
        if len(self.batches) == self._pause_after:
            self.paused.set()
            assert self.resume.wait(60)
        self.batches.append(Seen.of(batch))
        return self._runner.run(batch)

    @property
    def rows(self):
        return [sum(len(s.tokens) - s.start for s in batch.spans) for batch in self.batches]

    def settled_pages(self):
        """The page counts once the engine has taken in all that was sent to it."""
        self.resume.set()
        for _ in range(2):  # the second is admitted a whole step after the call
            self._model.generate([0], max_tokens=0)
        return self.engine.pool.counts
