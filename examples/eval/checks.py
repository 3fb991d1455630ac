def adds_no_files(result):
    names = sorted(path.name for path in result.workspace.iterdir())
    assert names == ["greet.sh"], f"the workspace has {names}"
