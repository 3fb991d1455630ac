"""Settings that are laid over others change only the fields that they set."""

import pytest

import sandlot
from sandlot import v1 as pb
from sandlot_server.config.merging import laid_over
from sandlot_server.errors import InvalidArgument
from sandlot_server.settings import updates

PROFILE = """
[profiles.careful]
agent = "fake"
env = { A = "profile" }
secrets = { FIRST = "the-first-secret" }
budget = { max_tokens = 90000 }
check = { command = "true", max_retries = 0 }
permission_policy = { default_action = "allow", rules = [{ action = "deny", command = "rm *" }] }
"""


def policy(rules):
    """From words such as `DENY:rm`."""
    pairs = (word.split(":") for word in rules.split())
    return pb.PermissionPolicy(rules=[{"action": action, "command": command} for action, command in pairs])


def test_fields_are_merged_at_any_depth():
    base = pb.Session(
        sandbox={
            "provider": "bubblewrap",
            "network": "ALLOW_LIST",
            "allowed_hosts": ["a"],
            "limits": {"cpus": 1},
        },
        budget={"max_cost_usd": 1, "max_tokens": 5, "max_working_time": {"seconds": 9, "nanos": 1}},
        delegation={"profiles": ["a"], "child_budget": {"max_tokens": 1}},
    )
    over = pb.Session(
        sandbox={"network": "OPEN", "limits": {"max_processes": 9}},
        budget={"max_tokens": 0, "max_working_time": {"nanos": 5}},
        delegation={"profiles": ["b"]},
    )
    assert laid_over(base, over) == pb.Session(
        sandbox={"provider": "bubblewrap", "network": "OPEN", "limits": {"cpus": 1, "max_processes": 9}},
        budget={"max_cost_usd": 1, "max_tokens": 0, "max_working_time": {"nanos": 5}},
        delegation={"profiles": ["b"], "child_budget": {"max_tokens": 1}},
    )


@pytest.mark.parametrize(
    ("base", "over", "joined"),
    [
        ("DENY:rm", "ALLOW:*", "DENY:rm ALLOW:*"),
        ("ALLOW:ls DENY:*", "DENY:a ALLOW:b", "DENY:a ALLOW:ls DENY:* ALLOW:b"),
        ("DENY:rm ALLOW:*", "ASK:*", "DENY:rm ASK:* ALLOW:*"),
        ("DENY:rm ALLOW:*", "ALLOW:ls DENY:*", "DENY:rm ALLOW:ls DENY:* ALLOW:*"),
        ("DENY:rm ASK:a", "DENY:rm ASK:a", "DENY:rm ASK:a"),
    ],
)
def test_rules_are_joined_with_restrictions_first(base, over, joined):
    assert laid_over(policy(base), policy(over)) == policy(joined)


def test_a_mask_replaces_what_it_names_at_any_depth():
    current = pb.Session(budget={"max_cost_usd": 1, "max_tokens": 5}, sandbox={"provider": "a"})

    def update(*paths, **values):
        return updates.applied(current, pb.Session(**values), paths, pb.Session())

    assert update("budget.max_tokens").budget == pb.Budget(max_cost_usd=1)
    assert update("budget", budget={"max_tokens": 0}).budget == pb.Budget(max_tokens=0)
    assert update("check.timeout", "usage", "sandbox.provider", sandbox={"provider": "a"}) == current
    for path, saying in [
        ("budget.max_cost", "Did you mean max_cost_usd?"),
        ("labels.team", "replaced whole"),
        ("sandbox.provider", "is fixed"),
    ]:
        with pytest.raises(InvalidArgument, match=saying):
            update(path)


def test_no_way_of_setting_one_field_loses_its_neighbours(start_server):
    server = start_server(PROFILE, http=True)
    with sandlot.connect(server.address, token=server.token) as client:
        session = client.create_session(
            profile="careful", permission_policy={"timeout": {"seconds": 60}}, budget={"max_tool_calls": 9}
        )
        session.update(permission_policy={"timeout": {"seconds": 50}}, budget=pb.Budget(max_tool_calls=8))
        patch = {
            "permissionPolicy": {"rules": [{"action": "ALLOW", "command": "rm x"}]},
            "budget": {"maxWorkingTime": "70s"},
            "env": {"B": "caller"},
            "secrets": {"SECOND": "the-second-secret"},
        }
        server.http_stub.client.patch(f"/v1/sessions/{session.id}", json=patch).raise_for_status()

        info = session.refresh()
        assert info.budget == pb.Budget(max_tokens=90000, max_tool_calls=8, max_working_time={"seconds": 70})
        assert (info.permission_policy.timeout.seconds, set(info.env)) == (50, {"A", "B"})
        assert list(info.secret_names) == ["FIRST", "SECOND"]
        turn = session.run("PERMIT rm x", check={"timeout": {"seconds": 30}}).result()
        assert turn.output_text == "denied"
        assert turn.check == pb.Check(command="true", max_retries=0, timeout={"seconds": 30})
        assert not session.update(permission_policy={"rules": []}, budget={}).permission_policy.rules
        assert not session.info.budget.ListFields()

        for settings, reason, saying in [
            (
                {"budget": {"maxCost": 1}},
                "UNKNOWN_FIELD",
                "'budget.maxCost' is unknown. Did you mean max_cost_usd?",
            ),
            ({"permission_policy": {"rules": [{"comand": "ls"}]}}, "UNKNOWN_FIELD", "rules[0].comand"),
            ({"modell": "m"}, "UNKNOWN_FIELD", "Did you mean model?"),
            ({"mode": "plan"}, "MALFORMED_REQUEST", "MODE_UNSPECIFIED, DEFAULT, PLAN"),
        ]:
            for call in (client.create_session, session.update):
                with pytest.raises(sandlot.InvalidArgument) as raised:
                    call(**settings)
                assert raised.value.reason == reason and saying in raised.value.message
