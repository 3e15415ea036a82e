"""Tests run side by side, so a port that one is about to use must not be given to another."""

import socket

from tests.support.programs import answers, free_port


def test_a_port_is_kept_for_whoever_asked_for_it():
    kept = [free_port() for _ in range(100)]
    for _ in range(2000):  # Linux draws from some 7,000 ports, so chance would hit about 28
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in kept

    assert not answers(kept[0])
    with socket.create_server(("127.0.0.1", kept[0])):
        assert answers(kept[0])
