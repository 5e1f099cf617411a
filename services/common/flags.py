"""Derives flags and environment variables from the fields of the settings dataclasses."""

import dataclasses
import inspect
import os
import shlex
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, TypeVar, get_args

import typer

ENV_PREFIX = "BATON_"

Settings = TypeVar("Settings")


def variable(name: str) -> str:
    """The name of the environment variable for a settings field."""
    return ENV_PREFIX + name.upper()


def as_environment(*groups: Any) -> dict[str, str]:
    """The variables that give another process these settings."""
    values = {name: value for group in groups for name, value in vars(group).items()}
    return {
        variable(name): "\n".join(value) if isinstance(value, list) else str(value)
        for name, value in values.items()
        if value is not None
    }


def options(
    settings: Any, panel: str, *, omit: Collection[str] = (), from_env: bool = True
) -> list[inspect.Parameter]:
    """A typer option for each field of `settings`, a class or an instance with the defaults."""
    parameters = []
    for field in dataclasses.fields(settings):
        if field.name not in omit:
            kind, text = get_args(field.type)
            envvar = (
                [variable(field.name), *field.metadata.get("variables", ())] if from_env else None
            )
            verbatim = from_env and field.metadata.get("verbatim")
            option = typer.Option(
                help=text,
                envvar=envvar,
                show_envvar=False,
                rich_help_panel=panel,
                callback=_verbatim(field.name, list[str] in get_args(kind)) if verbatim else None,
            )
            parameters.append(
                inspect.Parameter(
                    field.name,
                    inspect.Parameter.KEYWORD_ONLY,
                    default=getattr(settings, field.name),
                    annotation=Annotated[kind, option],
                )
            )
    return parameters


def _verbatim(name: str, repeatable: bool) -> Callable[..., Any]:
    """A callback that reads a flag's variable as it is.

    typer would take an empty variable for an unset one, and split a list's at every space.
    """

    def read(context: typer.Context, value: Any) -> Any:
        source, text = context.get_parameter_source(name), os.environ.get(variable(name))
        if text is None or (source is not None and source.name == "COMMANDLINE"):
            return value
        return [text] if repeatable else text

    return read


def declare(command: Any, parameters: list[inspect.Parameter]) -> None:
    """Replaces a command's `**values` with `parameters`, in the signature that typer reads."""
    existing = inspect.signature(command).parameters.values()
    named = [p for p in existing if p.kind is p.POSITIONAL_OR_KEYWORD]
    command.__signature__ = inspect.Signature([*named, *parameters])
    command.__annotations__ = {p.name: p.annotation for p in [*named, *parameters]}


def build(kind: type[Settings], values: Mapping[str, Any], omit: Collection[str] = ()) -> Settings:
    """Makes a settings dataclass from those of a command's `values` that are its fields."""
    names = inspect.signature(kind).parameters
    return kind(**{name: values[name] for name in names if name in values and name not in omit})


def parse(line: str, parameters: list[inspect.Parameter]) -> dict[str, Any]:
    """The values that the flags in `line` give to `parameters`. Raises ValueError."""

    def command(**values: Any) -> dict[str, Any]:
        return values

    declare(command, parameters)
    app = typer.Typer(add_completion=False)
    app.command(add_help_option=False)(command)
    words = shlex.split(line)
    try:
        values: dict[str, Any] = typer.main.get_command(app).main(words, standalone_mode=False)
    except Exception as error:  # typer does not export the class of its usage errors
        raise ValueError(getattr(error, "format_message", error.__str__)()) from error
    return values
