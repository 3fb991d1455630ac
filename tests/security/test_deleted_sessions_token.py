from sandlot import v1 as pb
from tests.support.archives import download, upload
from tests.support.driver import Driver, refused


def test_a_sessions_token_ends_with_it_however_its_id_comes_back(server):
    def holder():
        secret = server.stub.CreateToken(pb.CreateTokenRequest(token={"session_id": "reused"})).secret
        stubs = server.connect(secret)
        return stubs, Driver(lambda: stubs, "reused")

    session = server.session(id="reused")
    session.ask("SAY one")
    archive = download(session)
    for bring_back in (lambda: upload(server, archive), lambda: server.session(id="reused")):
        stubs, old = holder()
        old.call("DeleteSession")
        with refused("NOT_FOUND"):
            stubs.ListAgents(pb.ListAgentsRequest())
        new = bring_back().get()
        with refused("UNAUTHENTICATED", "BAD_TOKEN", saying="earlier session"):
            old.start("SAY two")
        with refused("UNAUTHENTICATED", "BAD_TOKEN"):
            stubs.ListFiles(pb.ListFilesRequest(sandbox_id=new.sandbox_id))
    assert holder()[1].ask("SAY three") == "three"
