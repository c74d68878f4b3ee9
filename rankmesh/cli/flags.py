"""The flags that several commands share."""

from typing import Annotated

from cyclopts import App, ArgumentCollection, Parameter

from rankmesh.pipeline.data_options import DataOptions
from rankmesh.spec.errors import ConfigError

Model = Annotated[str, Parameter(help="A Hugging Face name, or a model's folder.")]
Revision = Annotated[str | None, Parameter(help="A branch, tag or commit of a model on the Hub.")]
Json = Annotated[bool, Parameter(negative="", help="Print the result as JSON.")]
DataFlags = Annotated[DataOptions, Parameter(name="*", group="Data")]


def refuse_fractions(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """A cyclopts configuration source that adds nothing. Left to itself, cyclopts rounds `--steps 0.7` to 1."""
    for argument in arguments:
        for token in argument.tokens if argument.hint in (int, int | None) else ():
            try:
                whole = float(token.value).is_integer()
            except ValueError:
                whole = False
            if not whole:
                raise ConfigError(f"{argument.name} must be a whole number, not {token.value!r}.")
