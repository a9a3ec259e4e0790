"""A private RabbitMQ cluster of three nodes on loopback."""

import os
import re
import secrets
from pathlib import Path
from typing import Self

from scripts.ports import Port
from scripts.processes import ServerProcess
from scripts.rabbitmq import RabbitMQ

_NAMES = [f"durabbit{number}@localhost" for number in (1, 2, 3)]
_JOIN_THE_FIRST = {
    "cluster_formation.peer_discovery_backend": "classic_config",
    "cluster_formation.classic_config.nodes.1": _NAMES[0],
}


class Node(RabbitMQ):
    def __init__(self, directory: Path, name: str, epmd_port: Port, cookie: str) -> None:
        super().__init__(directory, {} if name == _NAMES[0] else _JOIN_THE_FIRST)
        self.name = name
        self._epmd_port = epmd_port
        self._environment |= {"RABBITMQ_NODENAME": name, "ERL_EPMD_PORT": str(epmd_port.number)}
        self.directory.mkdir(parents=True, exist_ok=True)
        (path := self.directory / ".erlang.cookie").write_text(cookie)
        path.chmod(0o600)

    def last_term_as_leader(self, queue: str) -> int:
        """From the node's log. 0 if it has never led the queue."""
        log = (self.directory / "log" / f"{self.name}.log").read_text()
        terms = re.findall(rf"queue '{re.escape(queue)}' .* -> leader in term: (\d+)", log)
        return max(map(int, terms), default=0)

    def _start_epmd(self) -> None:
        """Nodes find each other through one epmd, which must outlive each of them."""

    def start_shared_epmd(self) -> ServerProcess:
        epmd = self._spawn(self._find_epmd())
        epmd.wait_until(self._epmd_port.listening)
        return epmd


class Cluster:
    """`url` names every node. `with` starts them, and kills them."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        epmd_port, cookie = Port(), secrets.token_hex()
        self.nodes = [Node(Path(directory, name), name, epmd_port, cookie) for name in _NAMES]
        self.url = ";".join(node.url for node in self.nodes)

    def __enter__(self) -> Self:
        self._epmd = self.nodes[0].start_shared_epmd()
        try:
            for node in self.nodes:
                node.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        for process in (*self.nodes, self._epmd):
            process.kill()

    def leader_of(self, queue: str) -> Node:
        """The node that has won the quorum queue's latest election. It may have died since."""
        return max(self.nodes, key=lambda node: node.last_term_as_leader(queue))
