import pytest

import umbel


def refusal(source, kind=umbel.CheckpointError, **options):
    """The one line with which loading fails."""
    with pytest.raises(kind) as caught:
        umbel.load(source, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)
