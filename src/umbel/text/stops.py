"""Stop strings, matched across token borders."""

from collections.abc import Iterable, Sequence

_SURROGATES = range(0xD800, 0xE000)


class StopMatcher:
    """Passes text through, holding back whatever may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], special_tokens: Iterable[str] = ()) -> None:
        # A special token adds no text. One that a stop string names passes through here as a lone
        # surrogate, which decoded text never has.
        named = {token for stop in stops for token in special_tokens if token in stop}
        longest_first = sorted(named, key=len, reverse=True)
        self._marks = dict(zip(longest_first, map(chr, _SURROGATES), strict=False))
        self._unmark = dict.fromkeys(map(ord, self._marks.values()))
        self._stops = {form: stop for stop in stops for form in (stop, self._marked(stop))}
        self._held = ""

    def mark(self, special_token: str | None) -> str:
        """What to push for a special token."""
        return self._marks.get(special_token or "", "")

    def push(self, text: str, *, armed: bool = True) -> tuple[str, str | None]:
        """The text that is now safe to show, and the stop string that `text` completed, if any."""
        seen, text = len(self._held), self._held + text
        if armed:
            found = ((text.find(stop, max(seen - len(stop) + 1, 0)), stop) for stop in self._stops)
            if match := min((pair for pair in found if pair[0] >= 0), default=None):
                self._held = ""
                return text[: match[0]].translate(self._unmark), self._stops[match[1]]
        safe = min(_unfinished_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe].translate(self._unmark), None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held.translate(self._unmark)

    def _marked(self, stop: str) -> str:
        for token, mark in self._marks.items():
            stop = stop.replace(token, mark)
        return stop


def _unfinished_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    starts = range(max(len(text) - len(stop) + 1, 0), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))
