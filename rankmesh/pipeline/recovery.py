"""Where a run goes on after a fault, and when it gives up. It plans; the loop that uses it starts the ranks."""

import time
from collections.abc import Callable
from typing import Any

import msgspec

from rankmesh.checkpoint.store import Store
from rankmesh.mesh.cluster import Cluster
from rankmesh.mesh.hosts.lookout import Lookout
from rankmesh.mesh.process_mesh import described
from rankmesh.pipeline.dataset import count
from rankmesh.pipeline.restart_options import RestartOptions
from rankmesh.pipeline.stop import StopRequest
from rankmesh.spec.errors import CheckpointError, HostError, MeshError, MeshOutOfMemory
from rankmesh.spec.fit import nearest_within
from rankmesh.spec.topology import Topology

_WAIT_SECONDS = 120.0
_STORE_POLL_SECONDS = 5.0
_STRIKES = 3  # faults in a row on one host, after which its hardware is the likeliest cause


class Plan(msgspec.Struct, frozen=True):
    hosts: list[str] | None
    topology: Topology
    max_tokens: int | None
    must_recompute: bool = False

    def keywords(self) -> dict[str, Any]:
        """Those of `Trainer`."""
        keywords = {"hosts": self.hosts, "topology": self.topology, "max_tokens": self.max_tokens}
        return keywords | ({"recompute": "always"} if self.must_recompute else {})

    def __str__(self) -> str:
        budget = f" and --max-tokens {self.max_tokens}" if self.max_tokens else ""
        budget += " --recompute always" * self.must_recompute
        return f"on {', '.join(self.hosts) if self.hosts else 'this machine'} with {self.topology}{budget}"


class Recovery:
    """`cluster` is the one that the user asked for, and `least_tokens` the length of the run's longest sample."""

    def __init__(
        self,
        cluster: Cluster,
        store: Store,
        options: RestartOptions,
        least_tokens: int,
        stop: StopRequest,
        say: Callable[[str], None],
    ) -> None:
        self._store = store
        self._cluster, self._options, self._stop, self._say = cluster, options, stop, say
        self.least_tokens, self._max_tokens = least_tokens, cluster.settings.max_tokens
        # A CPU host keeps to its share, which is all that is known to fit in its memory.
        most = max(share.ranks for share in cluster.layout.shares)
        self._room = {host: gpus or most for host, gpus in cluster.gpus.items()}
        self._lookout = Lookout(cluster.least_gpus, cluster.settings.folder, store)
        self._barred: set[str] = set()
        self._blamed: list[str | None] = []  # for each fault since the last new checkpoint
        self._wait_seconds = _WAIT_SECONDS if options.wait_for_hosts is None else options.wait_for_hosts
        self._saved_step, self._must_recompute = -1, False
        self.plan = self._plan_for(list(self._room))

    def close(self) -> None:
        self._lookout.close()

    def can_grow(self) -> bool:
        """Whether hosts have come back that would give the run more ranks."""
        hosts = self._usable()
        return bool(hosts) and self._plan_for(hosts).topology.ranks > self.plan.topology.ranks

    def drop(self, hosts: list[str]) -> None:
        self._lookout.miss(hosts)

    def await_store(self) -> None:
        """What took the hosts may have cut the controller off from its store too. It waits as long as for them."""
        deadline = time.monotonic() + self._wait_seconds
        while time.monotonic() < deadline and not self._stop.signal:
            try:
                self._store.entries()
                return
            except CheckpointError as error:
                self._say(f"Waiting for the store. {error}")
                time.sleep(_STORE_POLL_SECONDS)

    def record(self, error: MeshError, saved_step: int, packed_tokens: int) -> None:
        """Raises if that was one fault too many. `packed_tokens` is the size of a recent step, if one is known."""
        if saved_step > self._saved_step:
            self._saved_step, self._blamed = saved_step, []
        self._blamed.append(error.host)
        if len(self._blamed) > self._options.max_restarts:
            restarts = count(self._options.max_restarts, "restart")
            why = (
                f"{restarts} in a row reached no new checkpoint"
                if self._options.max_restarts
                else "--max-restarts is 0"
            )
            raise self._giving_up(f"{why}. The last fault was:\n{described(error)}")
        if isinstance(error, MeshOutOfMemory):
            self._shrink(error.max_tokens, error)
        elif error._kind == "out of memory":
            self._shrink(self._max_tokens or packed_tokens, None)
        elif isinstance(error, HostError):
            self.drop(error.hosts)
        elif error.host in self._room and error._kind in ("lost", "cut"):
            self.drop([error.host])
        elif error.host in self._room and self._blamed[-_STRIKES:] == [error.host] * _STRIKES and self._usable()[1:]:
            self._say(f"{error.host} is left out from now on, after {_STRIKES} faults in a row.")
            self._barred.add(error.host)

    def replan(self) -> Plan | None:
        """Waits if no host is left. None if the run is asked to stop meanwhile."""
        deadline = time.monotonic() + (seconds := self._wait_seconds)
        if self._room and not self._usable():
            self._barred.clear()
        if self._room and not self._usable() and seconds:
            self._say(f"No host is left. Waiting up to {seconds:g} s for one to come back.")
        while self._room and not self._usable() and not self._stop.signal:
            if time.monotonic() >= deadline:
                raise self._giving_up(f"no host came back in {seconds:g} s.\n{self._lookout.reasons()}".rstrip())
            time.sleep(0.1)
        if self._stop.signal:
            return None
        self.plan = self._plan_for(self._usable())
        return self.plan

    def _usable(self) -> list[str]:
        return [host for host in self._lookout.present() if host not in self._barred]

    def _plan_for(self, hosts: list[str]) -> Plan:
        settings = self._cluster.settings
        if not self._room:
            return Plan(None, settings.topology, self._max_tokens, self._must_recompute)
        ranks = sum(self._room[host] for host in hosts)
        topology = nearest_within(settings.folder.shape, settings.topology, ranks)
        return Plan(hosts, topology, self._max_tokens, self._must_recompute)

    def _shrink(self, too_many: int, certain: MeshError | None) -> None:
        """The kernel's killer may have had another cause, so only a failed allocation can end the run here."""
        if too_many > self.least_tokens:
            self._max_tokens = max(too_many // 2, self.least_tokens)
        elif too_many and self._cluster.settings.recompute is None and not self._must_recompute:
            self._must_recompute = True
        elif certain:
            cure = "Use more --cp, or a lower --max-length with --truncate."
            raise self._giving_up(f"the longest sample alone does not fit in memory. {cure}\n{described(certain)}")

    def _giving_up(self, why: str) -> MeshError:
        where = f"resumes from step {self._saved_step}" if self._saved_step > 0 else "starts afresh"
        return MeshError(f"Giving up: {why}\nOnce that is mended, the same command {where}.")
