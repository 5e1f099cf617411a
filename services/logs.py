"""The log format of every process."""

import logging


def set_up_logging(level: str) -> None:
    """Log to standard error. `level` is for Baton's own messages; libraries only warn."""
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        level=logging.ERROR if level == "error" else logging.WARNING,
    )
    logging.getLogger("baton").setLevel(level.upper())
