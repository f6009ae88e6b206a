"""Stop strings, matched across token borders."""

from collections.abc import Sequence


class StopMatcher:
    """Passes text through, holding back whatever may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""

    def push(self, text: str, *, armed: bool = True) -> tuple[str, str | None]:
        """The text that is now safe to show, and the stop string that `text` completed, if any."""
        if not self._stops:
            return text, None
        seen, text = len(self._held), self._held + text
        if armed:
            found = ((text.find(stop, max(seen - len(stop) + 1, 0)), stop) for stop in self._stops)
            if match := min((pair for pair in found if pair[0] >= 0), default=None):
                self._held = ""
                return text[: match[0]], match[1]
        safe = min(_unfinished_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _unfinished_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    starts = range(max(len(text) - len(stop) + 1, 0), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))
