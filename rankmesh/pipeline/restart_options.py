from dataclasses import dataclass

from rankmesh.spec.options import real_number, whole_number


@dataclass(frozen=True, kw_only=True)
class RestartOptions:
    """What a run does when a rank or a host fails.

    Args:
        max_restarts: Give up after this many restarts in a row that reach no new checkpoint; 0 for no restarts.
        wait_for_hosts: Seconds to wait for all hosts at the start, and for any when none is left. Default: 0 and 120.
    """

    max_restarts: int = 5
    wait_for_hosts: float | None = None

    def check(self) -> None:
        whole_number("--max-restarts", self.max_restarts, 0)
        if self.wait_for_hosts is not None:
            real_number("--wait-for-hosts", self.wait_for_hosts, at_least=0)
