"""The error that every layer raises for something the operator must change."""


class SetupError(Exception):
    """Baton cannot start as asked. The message names the cause and is shown without a trace."""
