"""Starting, restarting and stopping a command, and what the operator is told when it fails."""

import asyncio
import os
import signal
import sys
import time

import anyio.to_thread
import pytest

from authsrv.gateway.stdio import child
from authsrv.gateway.stdio import upstream as upstream_module
from authsrv.guard.policy.refusals import UpstreamFailed
from tests.gateway.stdio.conftest import SECRET, SMALL, Client, content_of, is_running, read, use
from tests.support.site import eventually

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def quick_restarts(monkeypatch):
    monkeypatch.setattr(upstream_module, "RESTART_SECONDS", 0)


async def until(condition):
    await anyio.to_thread.run_sync(eventually, condition)


def python(code):
    return [sys.executable, "-IS", "-c", f"import os, sys, time\n{code}"]


async def test_first_calls_share_one_process_and_one_handshake(start):
    upstream = await start()
    seen = await asyncio.gather(*(use(upstream, "look") for _ in range(5)))
    assert len({each["pid"] for each in seen}) == 1
    assert sum('"initialize"' in line for line in seen[-1]["got"]) == 1


async def test_the_process_gets_its_own_variables_and_none_of_authsrvs(
    start, monkeypatch, tmp_path
):
    monkeypatch.setenv("AUTHSRV_SECRET_KEY", "ours")
    monkeypatch.setenv("BOBS_BROKER_KEY", "his")
    seen = await use(await start(), "look")
    assert (seen["env"]["KEY"], seen["cwd"]) == (SECRET, str(tmp_path))
    assert "PATH" in seen["env"]
    assert not {"AUTHSRV_SECRET_KEY", "BOBS_BROKER_KEY"} & seen["env"].keys()


async def test_a_crash_is_logged_and_the_next_call_starts_it_again(start, caplog):
    upstream = await start()
    first = await use(upstream, "look")
    with pytest.raises(UpstreamFailed):
        await use(upstream, "crash", words=f"Traceback\nbad key {SECRET}")
    assert "of ada exited with 3. Its standard error ends: Traceback | bad key ***" in caplog.text
    assert (await use(upstream, "look"))["pid"] != first["pid"]


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["./no-such-server"], "cannot be started: No such file or directory."),
        (["/"], "cannot be started: Permission denied."),
        (python("sys.exit('No account')"), "exited with 1. Its standard error ends: No account"),
        (python("print('Usage: broker')"), "which is not MCP: Usage: broker"),
        (python("os.close(1); sys.stdin.read()"), "closed its standard input or output"),
        (python("print('x' * 40_000_000)"), "printed a line that is too large"),
        (["sh", "-c", "sleep 60 & exit 4"], "exited with 4"),
        (["cat"], "refused the handshake"),
    ],
)
async def test_a_command_that_does_not_start_is_explained_and_gets_no_call(
    start, caplog, command, said
):
    client = Client(await start(command), "ada")
    with pytest.raises(UpstreamFailed):
        await client.call("pay", "write-1")
    assert not client.delivery.reached
    assert said in caplog.text


@pytest.mark.parametrize("loop", ["time.sleep(60)", "print('junk ' * 9)", "os.write(2, b'x' * 99)"])
async def test_a_command_that_never_answers_holds_up_no_other(start, caplog, loop):
    stuck = Client(await start(python(f"while True: {loop}"), timeout=0.5), "ada")
    waiting = asyncio.ensure_future(stuck.call("pay", "write-1"))
    assert await use(await start(), "look")
    with pytest.raises(UpstreamFailed):
        await waiting
    assert not stuck.delivery.reached
    assert "has not answered its handshake in 0.5 seconds" in caplog.text
    assert len(caplog.text) < 3000


async def test_a_start_that_takes_too_long_is_given_up(start, caplog, monkeypatch):
    monkeypatch.setattr(child, "START_SECONDS", 0.1)
    with pytest.raises(UpstreamFailed):
        await use(await start(["sleep", "60"], timeout=None), "look")
    assert "did not answer within 0.1 seconds of starting" in caplog.text


async def test_a_start_that_failed_is_not_repeated_for_every_call(start, tmp_path, monkeypatch):
    monkeypatch.setattr(upstream_module, "RESTART_SECONDS", 30)
    upstream = await start(["sh", "-c", "echo started >> starts"])
    for _ in range(20):
        with pytest.raises(UpstreamFailed):
            await use(upstream, "look")
    assert (tmp_path / "starts").read_text() == "started\n"


async def test_a_command_that_is_mended_works_with_no_restart_of_authsrv(start, tmp_path):
    upstream = await start(["./server", *SMALL[1:]])
    with pytest.raises(UpstreamFailed):
        await use(upstream, "look")
    (tmp_path / "server").symlink_to(sys.executable)
    deadline = time.monotonic() + 20
    while isinstance(
        (await asyncio.gather(use(upstream, "look"), return_exceptions=True))[0], Exception
    ):
        assert time.monotonic() < deadline
        await asyncio.sleep(0.02)


@pytest.mark.parametrize(
    "code",
    [
        "for letter in key + ' is bad': os.write(2, letter.encode()); time.sleep(0.001)",
        "os.write(2, (key + 'x' * 1990).encode())",  # where the text is cut for the log
        "os.write(2, (key * 9000 + 'x').encode())",  # where it was cut to save memory
        "os.write(2, b'Using ' + key[:-1].encode())",  # it died in mid-word
        "print(key)",
    ],
)
async def test_no_part_of_a_secret_is_logged(start, caplog, code):
    with pytest.raises(UpstreamFailed):
        await use(await start(python(f"key = os.environ['KEY']\n{code}")), "look")
    assert "exited with 0" in caplog.text
    assert not [n for n in range(len(SECRET) - 4) if SECRET[n : n + 5] in caplog.text]


async def test_a_crash_fails_every_open_call_as_one_that_may_have_run(start):
    ada = Client(upstream := await start(), "ada")
    await read(open_call := await ada.call("hold"))
    bob = Client(upstream, "bob")
    for waiting in bob.call("crash", "write-1"), open_call.read():
        with pytest.raises(UpstreamFailed):
            await waiting
    assert ada.delivery.reached
    assert bob.delivery.reached


async def test_a_process_that_hangs_is_replaced(start, caplog):
    upstream = await start()
    first = await use(upstream, "look")
    upstream.timeout = 0.2
    with pytest.raises(UpstreamFailed):
        await use(upstream, "freeze")
    await until(lambda: not is_running(first["pid"]))
    assert "hangs, so it is being stopped. Its standard error ends: about to freeze" in caplog.text
    upstream.timeout = 20
    assert (await use(upstream, "look"))["pid"] != first["pid"]


async def test_a_process_that_is_busy_with_a_write_is_left_to_finish_it(start, caplog):
    upstream = await start()
    pid = (await use(upstream, "look"))["pid"]
    upstream.timeout = 0.1
    writing = asyncio.ensure_future(Client(upstream, "ada").call("freeze", "write-1"))
    await until(lambda: "is left to finish a write" in caplog.text)
    os.kill(pid, signal.SIGCONT)
    assert await content_of(await writing) == {}


async def test_calls_do_not_pile_up_behind_a_process_that_has_stopped_reading(start, caplog):
    upstream = await start()
    pid = (await use(upstream, "look"))["pid"]
    os.kill(pid, signal.SIGSTOP)
    clients = [Client(upstream, "ada") for _ in range(12)]
    calls = [asyncio.ensure_future(each.call("pay", text="x" * 4_000_000)) for each in clients]
    with pytest.raises(UpstreamFailed):
        await calls[-1]
    assert [each.delivery.reached for each in clients] == [True] * 9 + [False] * 3
    assert caplog.text.count("is not reading its standard input") == 1
    os.kill(pid, signal.SIGKILL)
    await asyncio.gather(*calls, return_exceptions=True)


async def test_an_idle_process_is_stopped_but_not_during_a_call(start, monkeypatch, caplog):
    monkeypatch.setattr(child, "IDLE_SECONDS", 0.2)
    busy, idle = await start(), await start()
    await read(open_call := await Client(busy, "ada").call("hold", text="done"))
    pid = (await use(idle, "look"))["pid"]
    await until(lambda: not is_running(pid))
    await use(busy, "release")
    assert await content_of(open_call) == {"text": "done"}
    assert (await use(idle, "look"))["pid"] != pid
    assert not caplog.text


async def test_stopping_ends_a_process_that_will_not_go_and_its_children(start):
    upstream = await start()
    pids = (await use(upstream, "dig_in"))["pids"]
    await upstream.aclose()
    await until(lambda: not any(map(is_running, pids)))
    with pytest.raises(UpstreamFailed):
        await use(upstream, "look")
