"""No rented sandbox is left behind, whatever becomes of the call that makes it."""

import pytest

from sandlot import v1 as pb
from sandlot_server.errors import SandlotError
from sandlot_server.sandboxes.remote.provider import RemoteProvider
from tests.support.hosted import places
from tests.support.sandboxes import until, workspaces_in

pytestmark = pytest.mark.anyio


class Crash(BaseException):
    pass


@pytest.fixture(params=["e2b", "daytona", "boxd", "vercel", "freestyle"])
def vendor(request, stand_ins):
    with places.pointed_at(stand_ins(request.param)) as cloud:
        yield request.param, cloud


@pytest.mark.parametrize(
    "fault", [SandlotError("LOST", "The answer was lost."), Crash()], ids=["error", "crash"]
)
async def test_one_whose_id_was_never_recorded_is_destroyed_and_no_other(
    vendor, tmp_path, monkeypatch, fault
):
    (name, cloud), create = vendor, RemoteProvider.create

    async def create_and_fail(*arguments):
        await create(*arguments)
        raise fault

    async with workspaces_in(tmp_path, cloud.environ, **cloud.config) as first:
        await first.open((await first.create(pb.Sandbox(id="kept", provider=name))).id)
        monkeypatch.setattr(RemoteProvider, "create", create_and_fail)
        with pytest.raises(type(fault)):
            await first.open((await first.create(pb.Sandbox(id="lost", provider=name))).id)
    assert len(cloud.boxes) == (2 if isinstance(fault, Crash) else 1)
    async with workspaces_in(tmp_path, cloud.environ, **cloud.config):
        await until(lambda: len(cloud.boxes) == 1)
    assert [box.labels["sandlot-sandbox"] for box in cloud.boxes.values()] == ["kept"]


async def test_daytona_is_rid_of_one_that_failed_to_start_before_a_search_shows_it(
    stand_ins, tmp_path, monkeypatch
):
    with places.pointed_at(stand_ins("daytona")) as cloud:
        detail = cloud._detail
        monkeypatch.setattr(cloud, "_detail", lambda box: detail(box) | {"status": "failed"})
        monkeypatch.setattr(cloud, "labelled", lambda _: [])
        async with workspaces_in(tmp_path, cloud.environ, **cloud.config) as workspaces:
            with pytest.raises(SandlotError, match="error"):
                await workspaces.open((await workspaces.create(pb.Sandbox(provider="daytona"))).id)
        assert cloud.boxes == {}
