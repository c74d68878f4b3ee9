"""For messages that both `rankmesh train` and `PipelineTrainer` give, each in its user's terms."""

from typing import NamedTuple


class Wording(NamedTuple):
    are_flags: bool
    rerun: str  # what to run again, to resume
    shorten: str  # how a long sample is made to fit

    def option(self, keyword: str) -> str:
        return f"--{keyword.replace('_', '-')}" if self.are_flags else keyword

    def setting(self, keyword: str, value: object) -> str:
        return f"{self.option(keyword)} {value}" if self.are_flags else f"{keyword}={value!r}"


COMMAND = Wording(True, "command", "Use more --cp, or a lower --max-length with --truncate.")
PROGRAM = Wording(False, "program", "Use a topology with more cp, or shorter prompts and completions.")
