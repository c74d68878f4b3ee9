"""Flags that count something."""

from cyclopts import App, ArgumentCollection

from rankmesh.spec.errors import ConfigError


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
