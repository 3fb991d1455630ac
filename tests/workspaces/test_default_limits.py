import pytest

from sandlot import v1 as pb
from sandlot_server.config.schema import SandboxesConfig
from sandlot_server.workspaces.settings import validate

BOTH = ["memory_bytes", "max_processes"]


@pytest.mark.parametrize(
    ("provider", "asked", "expected"),
    [
        ({"local_workspace": True, "limits": BOTH}, {}, {"memory_bytes": 1 << 30, "max_processes": 4096}),
        ({"local_workspace": True, "limits": BOTH[1:]}, {"max_processes": 9}, {"max_processes": 9}),
        ({"local_workspace": True}, {}, {}),
        ({"id": "kubernetes", "limits": BOTH[:1]}, {}, {"memory_bytes": 1 << 30}),
        ({"id": "e2b", "limits": BOTH[:1]}, {}, {}),
    ],
)
def test_a_sandbox_gets_those_that_its_provider_can_enforce(provider, asked, expected):
    provider = pb.Provider(available=True, networks=["OPEN"], **provider)
    record = validate(pb.Sandbox(limits=asked), provider, SandboxesConfig(memory_bytes=1 << 30))
    assert record.limits == pb.Sandbox.Limits(**expected)
