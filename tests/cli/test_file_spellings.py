"""A key is read the same way in every file that people write."""

import json

import pytest

from sandlot_server.cli.extensions import read_tools
from sandlot_server.config import load_config


@pytest.mark.parametrize("key", ["input_schema", "inputSchema", "Input-Schema"])
def test_a_tools_file_may_be_as_mcp_lists_them(tmp_path, key):
    (path := tmp_path / "tools.json").write_text(json.dumps([{"name": "a", key: {"type": "object"}}]))
    assert [tool.input_schema_json for tool in read_tools(path)] == ['{"type": "object"}']


@pytest.mark.parametrize("key", ["idle_seconds", "idleSeconds", "IDLE-SECONDS"])
def test_the_config_file(tmp_path, key):
    (path := tmp_path / "sandlot.toml").write_text(f"[Limits]\n{key} = 7")
    assert load_config(path).limits.idle_seconds == 7
