"""The machines of one sampler, and the network over which their ranks talk.

A sampler on one machine stays on loopback. With `--nnodes`, the same command runs on each machine, and the ranks meet
at the first one's `--dist-init-addr`.
"""

import argparse
import ipaddress
import os
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

import psutil

from samebits.errors import InvalidInputError

_NAME_WAIT_SECONDS = 600  # Kubernetes publishes the first pod's name only once that pod runs
_NAME_POLL_SECONDS = 2


@dataclass(frozen=True)
class Machines:
    """SGLang's `--nnodes`, `--node-rank` and `--dist-init-addr`."""

    count: int
    index: int
    rendezvous: str

    @staticmethod
    def from_flags(flags: Sequence[str]) -> "Machines":
        """Read and check these three among SGLang's flags."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        parser.add_argument("--nnodes", type=int, default=1)
        parser.add_argument("--node-rank", type=int, default=0)
        parser.add_argument("--dist-init-addr", "--nccl-init-addr", default="")
        try:
            given, _ = parser.parse_known_args(flags)
        except argparse.ArgumentError as error:
            raise InvalidInputError(str(error)) from error
        if not 0 <= given.node_rank < given.nnodes:
            raise InvalidInputError(f"--node-rank {given.node_rank} must be from 0 to below --nnodes {given.nnodes}")
        return Machines(count=given.nnodes, index=given.node_rank, rendezvous=given.dist_init_addr)


def network_environment(rendezvous: str) -> dict[str, str]:
    """Return the variables that put the ranks on the network of the `rendezvous`. Any that the user has set is kept.

    Left alone, gloo would take the address of the host's name, which is often loopback.
    """
    own_address = _own_address(rendezvous)
    interface = _interface_with(own_address)
    if not ipaddress.ip_address(own_address).is_loopback:
        print(
            f"samebits: SGLang's ranks talk over {interface} ({own_address}) without authentication, and unpickle what"
            " they receive. Let only this sampler's machines reach its ports, other than the HTTP port.",
            file=sys.stderr,
        )
    defaults = {
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": f"={interface}",  # without the sign, NCCL takes it as a prefix
        "SGLANG_HOST_IP": own_address,
    }
    return {name: os.environ.get(name) or value for name, value in defaults.items()}


def _host_and_port(rendezvous: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{rendezvous}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InvalidInputError(f"--nnodes needs --dist-init-addr HOST:PORT, on the first machine, not '{rendezvous}'")


def _resolved(host: str) -> str:
    """Return the host's address, once its name is known."""
    deadline = time.monotonic() + _NAME_WAIT_SECONDS
    has_said_so = False
    while True:
        try:
            *_, socket_address = socket.getaddrinfo(host, port=None, type=socket.SOCK_STREAM)[0]
            return str(socket_address[0])
        except (OSError, UnicodeError) as error:
            if isinstance(error, UnicodeError) or time.monotonic() > deadline:
                raise InvalidInputError(f"--dist-init-addr: cannot find {host}: {error}") from error
            if not has_said_so:
                print(f"samebits: waiting for the name {host} of --dist-init-addr: {error}", file=sys.stderr)
                has_said_so = True
        time.sleep(_NAME_POLL_SECONDS)


def _own_address(rendezvous: str) -> str:
    """Return the address from which this machine reaches the `rendezvous`."""
    host, port = _host_and_port(rendezvous)
    address = _resolved(host)
    if ipaddress.ip_address(address).is_loopback and host not in (address, "localhost"):
        raise InvalidInputError(f"--dist-init-addr: {host} is {address} here; give an address that all machines reach")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, port))  # this only looks up the route, and sends nothing
            return probe.getsockname()[0]
    except OSError as error:
        raise InvalidInputError(f"--dist-init-addr: this machine has no route to {host}: {error}") from error


def _interface_with(address: str) -> str:
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return interface
    raise InvalidInputError(f"--dist-init-addr is reached from {address}, which no network interface has")
