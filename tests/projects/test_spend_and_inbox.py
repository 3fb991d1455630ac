import csv
import gzip
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

import pytest

from sandlot import v1 as pb
from tests.projects.conftest import CONFIG, delegating, new_team
from tests.support.archives import download, upload
from tests.support.cluster import Cluster
from tests.support.driver import refused
from tests.support.manual import ROOT
from tests.support.sandboxes import NEEDS_LANDLOCK
from tests.support.server import Server, bare_environment

pytestmark = NEEDS_LANDLOCK
DELEGATION = {"profiles": ["helper"]}


def report(team, *group_by, **fields):
    return team.stub.GetUsage(pb.GetUsageRequest(group_by=group_by, **fields))


def test_each_call_counts_once_and_outlives_its_session(pair):
    team = new_team(pair[0])
    session = team.session("forkable", labels={"ticket": "7"})
    session.ask("USAGE 100 10 0 0.5")
    middle = datetime.now(UTC)
    team.session().ask("USAGE 20 2 0 0.25")
    colleague = pair[1].as_key(team.key.project, id="zed")
    colleague.driver(session.id).fork().ask("USAGE 3 1")
    upload(team, download(session), id="copy")
    pair[0].check_and_clear()

    found = report(colleague, "key", "agent", "label:ticket")
    total = found.total
    assert (total.input_tokens, total.output_tokens, total.cost_usd, found.unpriced_tokens) == (
        123,
        13,
        0.75,
        4,
    )
    rows = [
        (it.key, it.agent, dict(it.labels), it.usage.input_tokens, it.usage.HasField("cost_usd"))
        for it in found.rows
    ]
    assert rows == [
        (team.key.id, "fake", {}, 20, True),
        (team.key.id, "forkable", {"ticket": "7"}, 100, True),
        ("zed", "forkable", {"ticket": "7"}, 3, False),
    ]
    assert (
        report(team, end_time=middle).total.input_tokens,
        report(team, start_time=middle).total.input_tokens,
    ) == (100, 23)
    assert report(team, "Day").rows[-1].day >= f"{middle:%Y-%m-%d}"
    assert {row.project: row.usage.input_tokens for row in report(pair[0], "project").rows}[
        team.key.project
    ] == 123
    assert [row.project for row in report(team, "project").rows] == [team.key.project]
    assert not report(new_team(pair[0])).total.input_tokens
    with refused("INVALID_ARGUMENT", saying="Did you mean model?"):
        report(team, "modle")


def test_a_childs_calls_are_its_own_and_its_parents_key_pays(server):
    team = new_team(server)
    used = team.session("claude", delegation=DELEGATION).run(delegating("USAGE 1000 1 0 1")).turn.usage
    rows = [(it.key, it.agent, it.usage.input_tokens) for it in report(team, "key", "agent").rows]
    assert rows == [(team.key.id, "claude", used.input_tokens - 1000), (team.key.id, "fake", 1000)]


def test_a_crash_neither_loses_nor_doubles_a_real_agents_calls(start_server):
    server = start_server()
    session = server.session("claude")
    session.wait_for("permission_requested", turn=(turn := session.start("RUN touch a\nSAY done")))
    session.wait_for("usage_updated")
    server.restart()
    used, found = session.finish(turn, "ALLOW_ONCE").turn.usage, report(server, "model", "key")
    assert (found.total.input_tokens, found.total.tool_calls) == (used.input_tokens, 1)
    assert found.total.cost_usd == pytest.approx(used.cost_usd) and {row.key for row in found.rows} == {
        "main"
    }
    assert all(row.model for row in found.rows)


@pytest.mark.parametrize("store", ["sqlite", pytest.param("postgres", marks=pytest.mark.system)])
def test_the_migration_fills_the_ledger(store, request):
    """0.1 wrote: 100 and 10 tokens in two turns, a child's 1,000, a fork's 5, and an import."""
    stored = ROOT / "tests/compatibility/0.1"
    if store == "sqlite":
        with closing(Server(CONFIG)) as server:
            server.data_dir.mkdir()
            (server.data_dir / "sandlot.db").write_bytes(
                gzip.decompress((stored / "family.db.gz").read_bytes())
            )
            found, listed = (
                report(server.start(), "agent"),
                server.stub.ListSessions(pb.ListSessionsRequest()),
            )
    else:
        with Cluster(request.getfixturevalue("postgres")) as cluster:
            cluster.sql(gzip.decompress((stored / "family.sql.gz").read_bytes()).decode())
            server = cluster.start(2, CONFIG)[0]
            found, listed = report(server, "agent"), server.stub.ListSessions(pb.ListSessionsRequest())
    assert {row.agent: row.usage.input_tokens for row in found.rows if row.usage.input_tokens} == {
        "fake": 1000,
        "forkable": 115,
    }
    assert (found.total.cost_usd, found.unpriced_tokens, len(listed.sessions)) == (1.75, 6, 5)


def test_the_inbox_has_all_that_waits_once_and_oldest_first(pair):
    team = new_team(pair[0])
    approver = pair[1].as_key(team.key.project, "APPROVER", name="Ada")
    sessions = [
        team.session(
            "fake" if number else "claude",
            id=f"T-{number}",
            labels={"n": "1"},
            delegation=None if number else DELEGATION,
        )
        for number in range(3)
    ]
    for session, prompt in zip(sessions[::-1], ["PERMIT rm x", "ASK", delegating("PERMIT ls")], strict=True):
        session.start(prompt)
        session.wait_for_state("WAITING")
    new_team(pair[0]).session().start("PERMIT theirs")
    first = approver.http_stub.ListInbox(pb.ListInboxRequest(page_size=2))
    rest = approver.stub.ListInbox(pb.ListInboxRequest(page_token=first.next_page_token))
    command, question, childs = [*first.entries, *rest.entries]
    assert (command.session_id, command.prompt, command.labels["n"]) == ("T-2", "PERMIT rm x", "1")
    assert question.question.parts and (
        childs.session_id,
        childs.permission_request.tool_call.command.line,
    ) == ("T-0", "ls")
    assert approver.driver("T-0").resolve(childs.permission_request, "DENY").decided_by == "Ada"
    sessions[1].call("DeleteSession")
    assert list(approver.stub.ListInbox(pb.ListInboxRequest()).entries) == [command]


def test_the_feed_has_no_gap_while_sessions_commit_side_by_side(pair):
    team = new_team(pair[0])
    views = [server.seen_with(team.token) for server in pair] * 2
    sessions = [view.session(id=f"T-{number}") for number, view in enumerate(views)]
    new_team(pair[0]).session(id="T-0").ask("SAY theirs")
    cursor, seen = views[0].stub.ListInbox(pb.ListInboxRequest()).cursor, []
    with ThreadPoolExecutor() as threads:
        work = [
            threads.submit(lambda it: [it.ask("PERMIT true") for _ in range(5)], each) for each in sessions
        ]
        while sum(event.HasField("turn_ended") for event in seen) < 20:  # it reconnects after each batch
            stream = views[len(seen) % 2].stub.WatchFeed(pb.WatchFeedRequest(cursor=cursor))
            batch = next(each for each in stream if each.events)
            stream.cancel()
            cursor, seen = batch.cursor, [*seen, *batch.events]
        assert all(each.result() for each in work)
    for session in sessions:
        logged = [
            it for it in session.events() if it.WhichOneof("payload").startswith(("turn", "permission"))
        ]
        assert [event for event in seen if event.session_id == session.id] == logged
    stream = views[1].http_stub.WatchFeed(pb.WatchFeedRequest(), metadata={"last-event-id": str(cursor)})
    sessions[0].call("DeleteSession")
    assert next(each.deleted_session_ids for each in stream if each.deleted_session_ids or each.events) == [
        "T-0"
    ]
    stream.cancel()
    with refused("OUT_OF_RANGE"):
        next(team.stub.WatchFeed(pb.WatchFeedRequest(cursor=1 << 60)))


def test_the_command_line(server, tmp_path):
    def sandlot(*arguments, token=server.token):
        env = bare_environment(tmp_path) | {
            "SANDLOT_ADDRESS": server.address,
            "SANDLOT_TOKEN": token,
            "COLUMNS": "80",
        }
        argv = [sys.executable, "-m", "sandlot_server", *arguments]
        return subprocess.run(argv, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout

    sandlot("projects", "create", "typed", "--max-cost", "50", "--deny", "command:rm *", "--network", "open")
    sandlot("projects", "update", "typed", "--network", "", "--max-live-agents", "3")
    shown = json.loads(sandlot("projects", "show", "typed"))
    assert shown.keys() == {"id", "permissionPolicy", "monthlyBudget", "maxLiveAgents"}
    key = sandlot("keys", "create", "--project", "typed", "--role", "developer", "--id", "ci").strip()
    session = server.seen_with(key).session(id="T-1", labels={"team": "=1+1"})
    session.ask(f"Mend the 表示 {'of the page ' * 9}\nUSAGE 10 5 0 1.5")
    session.start("PERMIT make deploy")
    session.wait_for_state("WAITING")
    _, row = sandlot("sessions", "list", token=key).splitlines()
    assert "$1.50  Mend the 表示 of" in row and row.endswith("make deploy") and len(row) + 2 <= 80
    assert "make deploy" in sandlot("inbox", token=key)
    [spent] = csv.DictReader(sandlot("usage", "--by", "key,label:team", "--csv", token=key).splitlines())
    assert (spent["key"], spent["label:team"], spent["cost_usd"]) == ("ci", "'=1+1", "1.500000")
    assert "typed" in sandlot("usage", "--by", "project")
    sandlot("keys", "delete", "ci")
    assert "DeleteKey" in sandlot("projects", "audit")
