def files_holding(folder, text):
    """The names of the files under a folder whose bytes contain the text."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(str(path.relative_to(folder)) for path in files if text.encode() in path.read_bytes())
