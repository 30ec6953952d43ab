"""The routers' addresses. Names are looked up again and again, each on a thread, since a lookup can take seconds."""

import ipaddress
import logging
import socket
import threading

from disagg.sockets.addresses import host_and_port, tcp_endpoint

log = logging.getLogger(__name__)

MOST_ROUTERS = 64  #: Routers that one worker serves
_LOOKUP_SECONDS = 1.0


class Lookup:
    def __init__(self, endpoints: list[str]) -> None:
        self._found: dict[str, tuple[str, ...]] = {each: () if _has_name(each) else (each,) for each in endpoints}
        self._closed = threading.Event()
        for each in filter(_has_name, self._found):
            threading.Thread(target=self._follow, args=(each,), name="lookup", daemon=True).start()

    def endpoints(self) -> dict[str, str]:
        """Each with an address for its host, and how it was given."""
        pairs = [(found, given) for given, all_found in self._found.items() for found in all_found]
        return dict(pairs[:MOST_ROUTERS])

    def close(self) -> None:
        self._closed.set()

    def _follow(self, endpoint: str) -> None:
        (host, port), has_warned = host_and_port(endpoint), False
        while not self._closed.is_set():
            try:
                self._found[endpoint] = tuple(tcp_endpoint(each, port) for each in _addresses(host))
                has_warned = False
            except (OSError, UnicodeError) as error:  # the last answer stands, so a fleet outlives its name server
                if not has_warned:
                    log.warning("cannot reach %s (%s); still trying", host, getattr(error, "strerror", error))
                has_warned = True
            self._closed.wait(_LOOKUP_SECONDS)


def _has_name(endpoint: str) -> bool:
    try:
        return endpoint.startswith("tcp://") and not ipaddress.ip_address(host_and_port(endpoint)[0])
    except ValueError:
        return True


def _addresses(host: str) -> list[str]:
    """Of one family, IPv4 if there are any, since a host's two addresses are one router."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    first = min(family for family, *_ in found)
    return sorted({str(address[0]) for family, *_, address in found if family == first})
