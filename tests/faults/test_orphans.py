"""However a session stops, its whole process tree goes, a child in another process group included."""

import signal

import psutil
import pytest

from tests.support.processes import has_ended
from tests.support.server import until


def start_tree(session, then):
    turn = session.start(f"CHILD\n{then}")
    _, child, _, agent = session.wait_for("item_delta", turn=turn).text.removesuffix("deaf").split()
    return psutil.Process(int(child)), psutil.Process(int(agent))


def alive(processes):
    return [process for process in processes if not has_ended(process)]


@pytest.mark.parametrize("then", ["HANG", "DEAF"])
@pytest.mark.parametrize("call", ["DeleteSession", "SuspendSession"])
def test_the_tree_is_gone_when_the_call_returns(server_with, call, then):
    session = server_with("[limits]\ncancel_seconds = 0.5\n").session()
    tree = start_tree(session, then)
    session.call(call)
    assert not alive(tree)


def test_a_child_does_not_outlive_an_agent_that_dies(server):
    session = server.session()
    child, agent = start_tree(session, "HANG")
    agent.kill()
    session.wait_for("turn_ended")
    assert not alive([child])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_server(start_server, number):
    server = start_server(http=True)
    tree = start_tree(server.session(), "DEAF")
    everything = psutil.Process(server.process.pid).children(recursive=True)
    assert set(tree) < set(everything)
    server.stop(number)
    if number == signal.SIGTERM:
        assert not alive(tree)
    until(lambda: not alive(everything))
    server.start()


def test_a_restart_ends_a_tree_whose_keeper_was_killed_with_the_server(start_server):
    server = start_server()
    tree = start_tree(server.session(), "DEAF")
    own = psutil.Process(server.process.pid)
    keepers = [own, *(process for process in own.children(recursive=True) if process not in tree)]
    for action in (psutil.Process.suspend, psutil.Process.kill):  # or one would see another die
        for process in keepers:
            action(process)
    server.restart()
    assert not alive(tree)
