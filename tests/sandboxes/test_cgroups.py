"""Version 2 on a folder laid out like it. The conformance suite tests whichever version the machine has."""

from sandlot import v1 as pb
from sandlot_server.sandboxes.bubblewrap.cgroups import Cgroups, find_parents


def test_version_2_groups_go_beside_the_servers_with_the_controllers_handed_down(tmp_path):
    unit = tmp_path / "system.slice/sandlot.service"
    (unit / "server").mkdir(parents=True)
    (unit / "cgroup.procs").touch()
    (unit / "cgroup.subtree_control").write_text("cpu memory io\n")
    parents = find_parents("0::/system.slice/sandlot.service/server\n", tmp_path)
    assert parents.keys() == {"cpus", "memory_bytes"}

    groups = Cgroups(parents, "box", pb.Sandbox.Limits(memory_bytes=1 << 30, cpus=1.5))
    groups.make()
    assert groups.folders == [str(unit / "box")]
    written = {file.name: file.read_text() for file in (unit / "box").iterdir()}
    assert written == {"memory.max": "1073741824", "cpu.max": "150000 100000"}
    (unit / "box/memory.events").write_text("low 0\noom 3\noom_kill 2\n")
    assert groups.memory_kills() == 2


def test_no_limit_is_offered_where_no_group_can_be_made(tmp_path):
    assert find_parents("4:memory:/a\n0::/a\n", tmp_path) == {}
