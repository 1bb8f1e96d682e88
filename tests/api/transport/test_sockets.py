"""A port that another program serves is refused, even where the system would share it."""

import functools
import socket

import pytest

from mlxserve.api.transport.sockets import listen
from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError


@pytest.fixture(autouse=True)
def ports_are_shared_as_on_macos(monkeypatch):
    monkeypatch.setattr(socket, "create_server", functools.partial(socket.create_server, reuse_port=True))


def listen_on(host, port):
    return listen(Settings(host=host, port=port, allow_no_api_key=True))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("127.0.0.1", "0.0.0.0"),
        ("127.0.0.1", "::"),
        ("0.0.0.0", "127.0.0.1"),
        ("0.0.0.0", "127.1"),  # stands for a network address: only the system reads it as loopback
    ],
)
def test_a_wildcard_and_a_specific_address_do_not_share_a_port(theirs, ours):
    with socket.create_server((theirs, 0)) as other, pytest.raises(MlxserveError, match="is in use"):
        listen_on(ours, other.getsockname()[1])


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_a_port_that_was_just_served_is_free(host):
    with socket.create_server(("127.0.0.1", 0)) as earlier:
        port = earlier.getsockname()[1]
        with socket.create_connection(("127.0.0.1", port)):
            earlier.accept()[0].close()
    listeners = listen_on(host, port)
    assert listeners[0].getsockname() == (host, port)
    for listener in listeners:
        listener.close()
