"""The folder in which Baton keeps a user's keys."""

import os
from pathlib import Path


def state_folder() -> Path:
    """The folder's path, whether or not it exists. Raises OSError if the user has no home."""
    try:
        return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "baton")
    except RuntimeError as error:
        raise OSError("this user has no home folder") from error
