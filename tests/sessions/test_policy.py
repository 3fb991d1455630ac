import dataclasses
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandlot import v1 as pb
from sandlot_server.agents.contract import Adapter
from sandlot_server.errors import InvalidArgument
from sandlot_server.policy import patterns
from sandlot_server.policy.policy import ALLOW, ASK, DENY, Verdict, decide, grant_keys
from sandlot_server.policy.validation import validate_policy

CWD = "/home/me/project"
COMMAND, EDIT, READ, MCP = pb.ToolCall.COMMAND, pb.ToolCall.EDIT, pb.ToolCall.READ, pb.ToolCall.MCP


def policy(default, *rules):
    return pb.PermissionPolicy(default_action=default, rules=rules)


def allow(**conditions):
    return pb.PermissionRule(action=ALLOW, **conditions)


def deny(**conditions):
    return pb.PermissionRule(action=DENY, **conditions)


def run(line, **fields):
    return pb.ToolCall(name="Bash", category=COMMAND, command=pb.Command(line=line), **fields)


def edit(*paths):
    return pb.ToolCall(name="Edit", category=EDIT, paths=paths)


def test_no_policy_asks():
    assert decide(pb.PermissionPolicy(), run("ls"), CWD) == Verdict(ASK, None)


def test_the_first_matching_rule_decides_and_the_strictest_command_wins():
    rules = policy(ASK, deny(command="git push*"), allow(command="git *"), deny(command="git log"))
    assert decide(rules, run("git log"), CWD) == Verdict(ALLOW, 1)
    assert decide(rules, run("git log && make"), CWD) == Verdict(ASK, None)
    assert decide(rules, run("make; git log | git push"), CWD) == Verdict(DENY, 0)


def test_a_rule_needs_all_its_conditions():
    rules = policy(DENY, allow(tool="mcp__GitHub__*", category=MCP), allow(tool="bash", command="ls"))
    assert decide(rules, pb.ToolCall(name="mcp__github__issues", category=MCP), CWD) == Verdict(ALLOW, 0)
    assert decide(rules, pb.ToolCall(name="mcp__github__issues", category=READ), CWD).action == DENY
    assert decide(rules, pb.ToolCall(name="mcp__gitlab__issues", category=MCP), CWD).action == DENY
    assert decide(rules, run("ls"), CWD) == Verdict(ALLOW, 1)
    assert decide(rules, run("ls -l"), CWD).action == DENY


@pytest.mark.parametrize(
    "line",
    [
        "git status",
        "  git   status --short  # why not",
        "git 'status' \"a; b\" 'c > d' e\\;f",
        "git status 2>&1 >/dev/null",
        "git status \\\n  --short",
        "git status && (git status -s | git status); { git status; }\n",
        'git status *.py "$HOME" ${PWD}/x',
        "git status <<'END'\n$(rm x)\nEND",
    ],
)
def test_allowed_lines(line):
    assert decide(policy(ASK, allow(command="git status*")), run(line), CWD) == Verdict(ALLOW, 0)


@pytest.mark.parametrize(
    "line",
    [
        *(f"git status{glue}rm -rf x" for glue in ("; ", " && ", " || ", " | ", " |& ", " & ", "\n", "\n\\")),
        *(f"git status {it}" for it in ("$(rm x)", "`rm x`", '"$(rm x)"', "<(rm x)", ">(rm x)", "$(>x)")),
        *(f"git status {it}" for it in ("> x", ">> x", "&> x", ">& x", "2> x", ">| x", "< x", "> $OUT")),
        *(f"git status {it}" for it in ("${a:-`rm x`}", "${a@P}", "$((a))", "<<< $(rm x)", "'", "$(")),
        "git status <<END\n`rm x`\nEND",
        "git status <<END > x\nEND",
        "git status <<END\n END\ngit status '\nEND\nrm x\n'",
        "git status \r#; rm x",
        "git status \\ #; rm x",
        "git status\n\\\nrm x",
        'git status "$\\\n(rm x)"',
        "(git status) > x",
        "GIT_DIR=x git status",
        "PATH=.; git status",
        "export PATH=.; git status",
        "for PATH in .; do git status; done",
        "git() { git status; }",
        "./git status",
        "sudo git status",
        "'git status/../run'",
        "git $SUBCOMMAND",
        "# git status",
        "",
    ],
)
def test_an_allow_rule_passes_nothing_else(line):
    assert decide(policy(ASK, allow(command="git status*")), run(line), CWD) == Verdict(ASK, None)


@pytest.mark.parametrize(
    "line",
    [
        *("rm x", "rm", "ls; rm x", "(rm x)", "echo $(rm x)", 'echo "`rm x`"', "cat <(rm x)", "a=$(rm x)"),
        *("'rm' x", 'r""m x', "\\rm x", "/bin/rm x", "A=1 rm x", "> log rm x", "rm 2>/dev/null x"),
        *(
            "sh -c 'rm x'",
            '/bin/bash -o pipefail -lc "ls; rm x"',
            "bash -c \"sh -c 'A=1 rm x'\"",
            "eval rm x",
        ),
        *("env -u A B=1 rm x", "env 'A=b c' rm x", "sudo -u root rm x", "command rm x", "exec rm x"),
        *("timeout -s KILL 5 rm x", "nohup nice -n 5 rm x &", "ls | xargs -n 1 rm", "time rm x"),
        *("find . -exec rm {} +", "trap 'rm x' EXIT", "f() { rm x; }", "for a in b; do rm $a; done"),
        *("case a in a) rm x;; esac", "[[ -n $(rm x) ]]", "if true; then rm x; fi"),
        # Not understood, so it might be rm.
        *("$CMD x", "r? x", "{rm,x}", "$'\\x72m' x", "r\\\nm x", "time { rm x; }", "ls '", ""),
        *('sh -c "$A"', "echo rm x | sh", "bash <<E\nrm x\nE", "env -S 'rm x'", ". <(echo rm x)"),
        *("cat <<E\n`rm x`\nE", "echo `echo \\`rm x\\``", "ls | xargs sh -c"),
        *(
            "ls | xargs -I{} rm {}",
            "ls | xargs -I {} rm {}",
            "ls | xargs -I {} {} x",
            "nice --adjustment=5 rm x",
        ),
    ],
)
def test_a_restricting_rule_finds_its_command(line):
    assert decide(policy(ALLOW, deny(command="rm *")), run(line), CWD) == Verdict(DENY, 0)


@pytest.mark.parametrize(
    "line",
    [
        *("echo rm x", "rmdir x", "git rm x", "echo 'a; rm x' > log", "command -v rm", "ls $HOME *.py"),
        *("A=1 timeout 5 pytest $FILES", "bash build.sh", "sh -c 'make all'", ". .venv/bin/activate"),
        *("cat > a.sh <<'E'\nrm $(ls)\nE", "cat <<-E | wc\n\t$A ${B}\n\tE\nls", "[ -f a ] && echo ${A:-b}"),
        *('for f in *.py; do wc -l "$f"; done', "git commit -m \"$(cat <<'E'\nFix it\nE\n)\""),
        *("python -c \"\nprint('a')\n\"", "export A=1 B=$PATH", "find . -exec wc {} \\;", "grep -r 'a$' ."),
        *("ls | xargs -I{} cp {} old", "ls | xargs -I {} cp {} old", "bash --version"),
    ],
)
def test_a_restricting_rule_leaves_ordinary_lines_alone(line):
    assert decide(policy(ALLOW, deny(command="rm *")), run(line), CWD) == Verdict(ALLOW, None)


@pytest.mark.parametrize(
    ("line", "action"),
    [
        *(
            (f"git {it} push origin", DENY)
            for it in ("-C app", "--no-pager", "-c a=b -C $APP", "--git-dir=x")
        ),
        *((f"git {it}", ALLOW) for it in ("-C app stash push", "-C $APP status", "commit -m push")),
    ],
)
def test_a_restricting_rule_looks_past_the_options_before_a_subcommand(line, action):
    rules = policy(ASK, deny(command="git push*"), allow(command="git *"))
    assert decide(rules, run(line), CWD).action == action


def test_an_allow_rule_does_not_look_past_options():
    assert decide(policy(ASK, allow(command="git log*")), run("git -c core.pager=x log"), CWD).action == ASK


@pytest.mark.parametrize(
    ("target", "action"),
    [("build/*", ALLOW), ("out/$NAME", ALLOW), ("/*", DENY), ("/$A", DENY), ("$A", DENY)],
)
def test_the_start_of_an_expanded_word_is_known(target, action):
    assert decide(policy(ALLOW, deny(command="rm -rf /")), run(f"rm -rf {target}"), CWD).action == action


def test_doubt_overrides_only_an_allow():
    rules = [deny(command="git push*"), allow(command="git *")]
    assert decide(policy(ASK, *rules), run("git $WHAT"), CWD) == Verdict(DENY, 0)
    assert decide(policy(ASK, *rules), run("git log $WHAT"), CWD) == Verdict(ALLOW, 1)
    assert decide(policy(ASK, *rules), run("$WHAT"), CWD) == Verdict(ASK, None)
    assert decide(policy(ALLOW), run("$WHAT '"), CWD) == Verdict(ALLOW, None)


def test_allowing_a_wrapper_does_not_allow_what_is_denied_inside_it():
    rules = policy(ASK, allow(command="sudo *"), deny(command="rm *"))
    assert decide(rules, run("sudo make"), CWD) == Verdict(ALLOW, 0)
    assert decide(rules, run("sudo rm x"), CWD) == Verdict(DENY, 1)


def test_a_pattern_may_be_quoted_like_a_command():
    rules = policy(ASK, allow(command="git  commit -m 'a; b'"))
    assert decide(rules, run('git commit -m "a; b"'), CWD).action == ALLOW


@pytest.mark.parametrize(
    ("pattern", "path", "matches"),
    [
        ("src/*.py", "src/a.py", True),
        ("src/*.py", "src/deep/a.py", False),
        ("./src/**/*.py", f"{CWD}/src/a.py", True),
        ("src/", "src/deep/.hidden", True),
        ("src/**", "src", True),
        ("src/**", "src2/a", False),
        ("src/**", "src/../secret", False),
        ("**", "../other/a", False),
        ("**", f"{CWD}-other/a", False),
        ("../other/*", "/home/me/other/a", True),
        ("/etc/**", "../../../../etc/passwd", True),
        ("/etc/*", "//etc/./passwd", True),
        ("[a]?.txt", "[a]?.txt", True),
        ("[a]?.txt", "ab.txt", False),
    ],
)
def test_path_patterns(pattern, path, matches):
    assert decide(policy(ASK, allow(path=pattern)), edit(path), CWD).action == (ALLOW if matches else ASK)


def test_a_star_in_cwd_is_no_pattern():
    assert decide(policy(ASK, allow(path="**")), edit("/repos/other/a"), "/repos/*").action == ASK


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    st.lists(st.sampled_from(["a", "b", "*", "a*", "*b*a", "**"]), min_size=1, max_size=5),
    st.lists(st.sampled_from(["a", "b", "ab", "ba"]), min_size=1, max_size=5),
)
def test_path_matching_agrees_with_a_regular_expression(pattern, names):
    expected = "".join("(/[^/]+)*" if it == "**" else "/" + it.replace("*", "[^/]*") for it in pattern)
    path = "/" + "/".join(names)
    assert patterns.matches_path("/".join(pattern), path, "/") == bool(re.fullmatch(expected, path))


def test_every_path_counts_and_so_does_the_source_of_a_move():
    rules = policy(ASK, deny(path="**/.env"), allow(path="src/**"))
    assert decide(rules, edit("src/a", "src/b"), CWD) == Verdict(ALLOW, 1)
    assert decide(rules, edit("src/a", "b"), CWD) == Verdict(ASK, None)
    move = pb.ToolCall(category=EDIT, file_changes=[pb.FileChange(path="src/a", old_path=".env")])
    assert decide(rules, move, CWD) == Verdict(DENY, 0)


@pytest.mark.parametrize("paths", [[], ["~/a"], ["a/" * 5000]])
def test_an_edit_of_unknown_paths_is_not_understood(paths):
    assert decide(policy(ASK, allow(path="**")), edit(*paths), CWD) == Verdict(ASK, None)
    assert decide(policy(ALLOW, deny(path=".env")), edit(*paths), CWD) == Verdict(DENY, 0)


def test_a_path_rule_restricts_a_command_but_never_allows_one():
    assert decide(policy(ALLOW, deny(path=".env")), run("sh -c 'echo a > ./.env'"), CWD) == Verdict(DENY, 0)
    assert decide(policy(ASK, allow(path="**")), run("cat a; rm b", paths=["a"]), CWD).action == ASK
    assert decide(policy(ASK, allow(command="cat *")), run("cat a", paths=["a"]), CWD).action == ALLOW


@pytest.mark.parametrize(
    "line",
    ["ls " + "a" * 10**7, "$(" * 50_000, "ls;" * 50_000, "ls|" * 50_000, "sudo -a b " * 1000, "eval " * 2000],
    ids=lambda line: line[:10],
)
def test_huge_lines_are_not_understood(line):
    rules = policy(ALLOW, deny(command="*a" * 400 + "*b"))
    assert decide(rules, run(line), CWD) == Verdict(DENY, 0)


def test_what_is_left_when_time_runs_out_is_not_understood():
    rules = [deny(path="**/" + "a*/" * 30 + f"b{number}/**") for number in range(100)]
    call = edit(*("a/" * 60 + str(number) for number in range(10_000)))
    assert decide(policy(ALLOW, *rules), call, CWD) == Verdict(DENY, 0)


def test_grants_cover_the_same_line_paths_or_tool():
    def keys(call):
        return grant_keys(call, CWD)

    assert keys(run("ls")) == keys(run("ls", title="List"))
    assert not keys(run("ls")) & keys(run("ls; rm x"))
    assert keys(edit(f"{CWD}/x/../a")) < keys(edit("a", "b"))
    assert not keys(edit("a")) & keys(pb.ToolCall(name="Edit", category=READ, paths=["a"]))
    assert keys(pb.ToolCall(name="a", input_json="1")) == keys(pb.ToolCall(name="a", input_json="2"))
    assert not keys(pb.ToolCall(name="a")) <= keys(pb.ToolCall(name="b"))


ADAPTER = Adapter("a", "Some Agent", None, None, frozenset(), asks_about=frozenset({COMMAND, EDIT}))


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (pb.PermissionRule(tool="a"), "needs an action"),
        (pb.PermissionRule(action=9, tool="a"), "needs an action"),
        (allow(), "use default_action"),
        (allow(category=99), "unknown category"),
        (allow(command=" "), "blank command"),
        (allow(tool="a" * 2000), "over 1024"),
        (allow(command="a", path="b"), "two rules"),
        (allow(command="a", category=EDIT), "only the category COMMAND"),
        (allow(path="a", category=COMMAND), "command pattern"),
        (deny(command="curl * | sh"), "never match"),
        (allow(command="CI=1 make"), "never match"),
        (deny(command="echo it's"), "open quote"),
        (deny(path="~/.ssh/**"), "absolute"),
        (deny(path="**.env"), "between slashes"),
        (deny(category=READ), "Some Agent does not ask about READ calls (it asks about: COMMAND, EDIT)"),
        (deny(tool="Bash(git push:*)"), "more than a name"),
        (deny(tool="Write|Edit"), "more than a name"),
        (deny(path="*.{pem,key}"), "braces"),
        (pb.PermissionRule(action=ASK, tool="mcp__a__*"), "does not ask about MCP"),
    ],
)
def test_bad_rules_are_refused_by_their_place(rule, cause):
    with pytest.raises(InvalidArgument, match=rf"rules\[1\].*{re.escape(cause)}"):
        validate_policy(policy(ASK, deny(command="echo 'a|b'"), rule), ADAPTER)


def test_only_restricting_rules_need_an_agent_that_asks():
    silent = dataclasses.replace(ADAPTER, asks_about=frozenset())
    validate_policy(policy(ALLOW, allow(category=READ)), silent)
    for rule in deny(path="a"), deny(tool="a"), deny(command="a"):
        validate_policy(policy(ALLOW, rule), ADAPTER)
        with pytest.raises(InvalidArgument, match="would never apply"):
            validate_policy(policy(ALLOW, rule), silent)


@pytest.mark.parametrize(
    "fields", [{"default_action": 9}, {"timeout": {"seconds": 0}}, {"rules": [allow(tool="a")] * 257}]
)
def test_bad_policies_are_refused(fields):
    with pytest.raises(InvalidArgument, match=f"permission_policy.{next(iter(fields))}"):
        validate_policy(pb.PermissionPolicy(**fields), ADAPTER)
