"""What can be checked of every page: its links, and its config files."""

import re
import tomllib

import msgspec
import pytest

from sandlot_server.config import Config, Limits, load_config
from tests.compatibility.surface import reasons, surface
from tests.support.manual import ROOT, blocks

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(text, id=f"{page.name}-{number}")
        for page in PAGES
        for number, text in enumerate(blocks(page, "toml"))
        if "project" not in tomllib.loads(text)  # a plug-in's pyproject.toml
    ],
)
def test_config_examples_load_also_as_windows_saves_them(tmp_path, text):
    for name in re.findall(r'^\s*(?:\w+_file|script|kubeconfig) = "([\w.]+)"', text, re.MULTILINE):
        (tmp_path / name).touch()
    (plain := tmp_path / "plain.toml").write_text(text)
    (windows := tmp_path / "windows.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_config(windows) == load_config(plain)


def test_every_table_is_named_and_the_limits_are_the_defaults():
    page = ROOT / "docs/configuration.md"
    assert [name for name in Config.__struct_fields__ if f"`[{name}" not in page.read_text()] == []
    assert tomllib.loads(blocks(page, "toml")[0])["limits"] == msgspec.structs.asdict(Limits())


def code_words(text):
    code = re.findall(r"```.*?```|`[^`\n]*`", text, flags=re.DOTALL)
    return set(re.findall(r"[\w-]+", " ".join(code)))


def is_documented(name, pages):
    """One page has, as code, the flag or key together with its command or table."""
    _, *words = [word for word in re.split("[ .]", name) if word != "NAME"]
    return any(page >= set(words) for page in pages)


def test_every_command_flag_and_config_key_is_on_a_page_about_it():
    pages = [code_words(page.read_text()) for page in PAGES if page.name not in ("api.md", "CHANGELOG.md")]
    names = [name for name in surface() if name.startswith(("sandlot ", "config "))]
    long_names = [name for name in names if not re.search(r" -\w$", name)]
    assert [name for name in long_names if not is_documented(name, pages)] == []
    assert not is_documented("config webhooks.NAME.cwd", pages) and not is_documented(
        "sandlot serve --run", pages
    )


def test_the_reasons_on_the_errors_page_exist():
    named = set(re.findall(r"`([A-Z_]+)`", (ROOT / "docs/errors.md").read_text()))
    patterns = {name for name in named if "X" in name.split("_")}
    assert named - patterns - {reason for reason, _ in reasons()} == set()
