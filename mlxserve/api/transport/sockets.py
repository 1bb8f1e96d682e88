"""The listening sockets. They are bound before any model loads, so a busy port shows at once."""

import errno
import ipaddress
import socket

from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError

_OTHER_FAMILY = {"127.0.0.1": "::1", "0.0.0.0": "::", "::": "0.0.0.0"}
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def listen(settings: Settings) -> list[socket.socket]:
    check_exposure(settings)
    address = "127.0.0.1" if settings.host == "localhost" else settings.host.strip("[]")
    try:
        listeners = [_bind(address, settings.port)]
    except OSError as error:
        raise _cannot_listen(address, settings.port, error) from None
    # Listen on both IPv4 and IPv6, because Node resolves localhost to ::1.
    if other_address := _OTHER_FAMILY.get(address):
        try:
            listeners.append(_bind(other_address, listeners[0].getsockname()[1]))
        except OSError as error:
            # Any other error means that the machine has no IPv6, and one socket is then enough.
            if error.errno == errno.EADDRINUSE and settings.port:
                listeners[0].close()
                raise _cannot_listen(other_address, settings.port, error) from None
    return listeners


def check_exposure(settings: Settings) -> None:
    if not (is_loopback(settings.host.strip("[]")) or settings.api_key or settings.allow_no_api_key):
        raise MlxserveError(
            f"--host {settings.host} lets other machines in. Add --api-key or --allow-no-api-key."
        )


def url_of(address: str, port: int) -> str:
    address = _LOOPBACK_OF_WILDCARD.get(address, address)
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def ip_address_of(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def is_loopback(name: str) -> bool:
    address = ip_address_of(name)
    return address.is_loopback if address else name == "localhost"


def _bind(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    # macOS lets a wildcard address and a specific one share a port, and the specific one gets the clients.
    # This is checked only here, so a program that takes the specific address later still gets them.
    if port and _is_answered(address, port, family):
        raise OSError(errno.EADDRINUSE, "in use")
    listener = socket.create_server((address, port), family=family, backlog=512)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _is_answered(address: str, port: int, family: socket.AddressFamily) -> bool:
    with socket.socket(family) as sock:
        # Binding raises for another machine's address, so this never connects to another machine.
        sock.bind((address, 0))
        sock.settimeout(0.2)
        return sock.connect_ex((_LOOPBACK_OF_WILDCARD.get(address, address), port)) == 0


def _cannot_listen(address: str, port: int, error: OSError) -> MlxserveError:
    if error.errno == errno.EADDRINUSE:
        return MlxserveError(f"Port {port} is in use. Stop what holds it, or pick another with --port.")
    return MlxserveError(f"Cannot listen on {address}, port {port}: {error.strerror}.")
