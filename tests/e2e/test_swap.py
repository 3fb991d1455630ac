"""One session, handed from one real agent to the next."""

from sandlot import v1 as pb
from tests.support.driver import select
from tests.support.server import install


def test_a_session_goes_from_claude_to_codex_to_opencode(server, tmp_path):
    session = server.session("claude", cwd=tmp_path)
    session.ask("RUN echo albatross > birds.txt\nSAY Noted by the first.")
    earlier = ["echo albatross", "Noted by the first."]
    for agent, bird in ("codex", "cormorant"), ("opencode", "puffin"):
        install(agent)
        session.update(agent=agent, endpoint="scripted")
        session.ask(f"RUN echo {bird} >> birds.txt")
        memory = session.ask("RECALL")
        earlier.append(f"echo {bird}")
        assert [text for text in earlier if text not in memory] == []

    assert (tmp_path / "birds.txt").read_text().split() == ["albatross", "cormorant", "puffin"]
    events = session.events()
    handovers = [notice.message for notice in select(events, "notice") if notice.kind == pb.Notice.HANDOVER]
    assert [message.partition(".")[0] for message in handovers] == [
        "codex takes over from claude",
        "opencode takes over from codex",
    ]
    assert select(events, "unmapped") == []
