"""Real git and real folders, as the oracle for checkpoints."""

import os
import subprocess


def git(folder, *arguments, home=None, stdin=None, check=True):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@localhost", "-c", "protocol.file.allow=always"]
    env = {"PATH": os.environ["PATH"], **({"HOME": str(home)} if home else {})}
    done = subprocess.run(
        ["git", *identity, *arguments], cwd=folder, env=env, input=stdin, capture_output=True
    )
    assert not (check and done.returncode), done.stderr
    return done.stdout if check else done


def commit_all(folder, *forced, home=None, init=()):
    git(folder, "init", "-q", *init)
    git(folder, "add", "-A", home=home)
    if forced:
        git(folder, "add", "-f", "--", *forced)
    git(folder, "commit", "-qm", "start", "--allow-empty")


def write(folder, files):
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data if isinstance(data, bytes) else data.encode())


def contents(folder, *, with_git=True):
    """Every file with its permissions, and every link."""
    return {
        str(path.relative_to(folder)): path.readlink()
        if path.is_symlink()
        else (path.read_bytes(), path.stat().st_mode & 0o777)
        for path in folder.rglob("*")
        if (path.is_symlink() or path.is_file()) and (with_git or ".git" not in path.parts)
    }


def numbered(count, **changed):
    """Lines that differ from each other. `l3="x"` replaces the third."""
    return "".join(f"{changed.get(f'l{number}', f'line {number}')}\n" for number in range(1, count + 1))
