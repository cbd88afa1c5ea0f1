"""Loading a cached model when the hub can't be reached, where its client would retry each file for minutes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_SECONDS_TO_ANSWER = 5


@contextmanager
def offline_if_unreachable(name: str) -> Iterator[None]:
    """Within the block, the hub's client reads only its cache, unless the hub answers or `name` is a folder."""
    from huggingface_hub import constants, get_session

    was_offline = constants.HF_HUB_OFFLINE
    try:
        if not (was_offline or os.path.isdir(name)):
            get_session().head(constants.ENDPOINT, timeout=_SECONDS_TO_ANSWER)
    except Exception:  # each version of the client has errors of its own
        constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline
