"""The files that a shell line names. Any argument may be one; of common programs, more is known."""

import glob
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from sandlot import v1 as pb
from sandlot_server.policy import shell
from sandlot_server.policy.shell import Word, Words
from sandlot_server.policy.shell_wrappers import wrapped_by

Kinds: TypeAlias = frozenset[pb.ToolCall.Category.ValueType]
READS: Kinds = frozenset({pb.ToolCall.READ})
EDITS: Kinds = frozenset({pb.ToolCall.EDIT})

_MAX_FOLDERS = 8


def _set(names: str) -> frozenset[str]:
    return frozenset(names.split())


_READERS = _set("cat tac nl head tail less more cut od xxd hexdump strings base64 sort uniq sed awk jq paste")
_WRITERS = _set("rm rmdir unlink shred touch mkdir tee truncate chmod chown chgrp")
_COPIERS = _set("cp ln install rsync scp")
_GREPS = _set("grep egrep fgrep zgrep")
_SEARCHERS = _set("rg ag ack rgrep")  # these go into folders unasked
_TAKE_FOLDERS = _set("tar zip 7z diff")
_CHANGE_NOTHING = _GREPS | _set("cat nl head tail wc cut ls pwd cd echo stat which diff rg find git")
_GIT_LOOKS = _set("status log diff show grep blame ls-files rev-parse")
_GIT_EDITS = _set("rm mv checkout restore clean")
_FIND_RUNS = _set("-exec -execdir -ok -okdir")
_SHORT_WITH_VALUE = {"grep": "efABCmdD", "rg": "efABCmdgtTjMrE"}
_LONG_WITH_VALUE = re.compile(
    r"--(regexp|file|i?glob|include|exclude(-dir|-from)?|(after-|before-)?context|max-(count|depth|columns|filesize)"
    r"|type(-not|-add|-clear)?|threads|replace|encoding|engine|sortr?|colors?|pre(-glob)?|ignore-file|label"
    r"|directories|devices|binary-files|[\w-]+-separator|[\w-]+-limit|hyperlink-format)"
)
_STREAMS = re.compile(r"/dev/(null|std(in|out|err)|tty|fd/\d+)")


@dataclass(frozen=True)
class Use:
    path: str  # absolute, with any `..` left in; empty if it cannot be known
    kinds: Kinds
    is_glob: bool = False
    deep: bool = False  # if it is a folder, the files below it are used too
    only: tuple[str, ...] = ()  # of those, just the ones with such names
    skip: tuple[str, ...] = ()  # and not these
    skip_folders: tuple[str, ...] = ()
    if_exists: bool = False  # a plain word, such as `status`, which is more likely no path at all


@dataclass(frozen=True)
class _Argument:
    word: Word
    use: Use
    is_file: bool = False  # for certain, so it matters if the word is not known


def used_by_line(text: str, cwd: str, home: str) -> list[Use]:
    line = shell.split(text)
    inner = wrapped_by(line.commands)
    commands = line.commands + inner.commands
    programs = {_program(words) for words in commands}
    arguments = [
        _Argument(target, Use("", EDITS if writes else READS), is_file=True)
        for target, writes in line.redirections + inner.redirections
    ]
    for words in commands:
        if len(commands) > 1 or _program(words) not in ("echo", "printf"):
            is_piped = any(words is each for each in line.piped + inner.piped)
            arguments += _arguments(words, is_piped, "xargs" in programs)
    if "xargs" in programs and "find" not in programs:  # whatever lists its files, they may be any
        arguments.append(_Argument(Word("."), Use("", READS, deep=True)))
    folders = _folders(text, commands, cwd, home)
    uses = [use for each in arguments for folder in folders for use in _located(each, folder, home)]
    if not folders or shell.UNKNOWN in commands:
        uses.append(Use("", READS | EDITS))
    return list(dict.fromkeys(uses))


def changes_nothing(text: str) -> bool:
    """Whether the line plainly only looks at things."""
    line = shell.split(text)
    for words in line.commands:
        program, texts = words[0].text, [word.text for word in words[1:]]
        acts = any(re.match(r"-(exec|ok|delete|fprint|fls|-pre|-output|O)", each) for each in texts)
        if program not in _CHANGE_NOTHING or acts or (program == "git" and not _GIT_LOOKS & set(texts[:1])):
            return False
    return not line.does_more


def _program(words: Words) -> str:
    return posixpath.basename(words[0].text)


def _arguments(words: Words, is_piped: bool, feeds_xargs: bool) -> Iterator[_Argument]:
    program, rest = _program(words), words[1:]
    texts = [word.text for word in rest]
    if "/" in words[0].text:
        yield _Argument(words[0], Use("", READS))
    if program == "git" and "grep" in texts:
        yield from _searched("grep", (Word("-r"), *rest[texts.index("grep") + 1 :]), is_piped=False)
    elif program in _GREPS | _SEARCHERS:
        yield from _searched(program, rest, is_piped)
    elif program == "find":
        yield from _found(rest, feeds_xargs)
    elif program in _COPIERS or program == "mv":
        yield from _copied(program, rest)
    else:
        in_place = program in ("sed", "perl") and any(re.match(r"-[a-zA-Z]*i|--in-place", it) for it in texts)
        by_git = program == "git" and bool(_GIT_EDITS.intersection(texts))
        kinds = EDITS if program in _WRITERS else READS | EDITS if in_place or by_git else READS
        is_file = program in _READERS | _WRITERS | _TAKE_FOLDERS
        deep = program in _TAKE_FOLDERS or program in ("rm", "chmod", "chown", "chgrp")
        for word in rest:
            is_output = program == "dd" and word.text.startswith("of=")
            if not word.text.startswith(("--exclude=", "--ignore=")):
                yield _Argument(word, Use("", EDITS if is_output else kinds, deep=deep), is_file)


def _searched(program: str, words: Words, is_piped: bool) -> Iterator[_Argument]:
    options, operands = _split_options(words, _SHORT_WITH_VALUE["rg" if program == "rg" else "grep"], program)
    names = {name for name, _ in options}
    globs = [value.text for name, value in options if name in ("-g", "--glob", "--include")]
    only = tuple(each for each in globs if not each.startswith("!"))
    negated = tuple(each[1:] for each in globs if each.startswith("!") and program == "rg")
    skip = negated + tuple(value.text for name, value in options if name == "--exclude")
    skip_folders = tuple(each.removesuffix("/") for each in negated)
    skip_folders += tuple(value.text for name, value in options if name == "--exclude-dir")
    recursive = program in _SEARCHERS or bool(
        names & {"-r", "-R", "-d", "--recursive", "--dereference-recursive", "--directories"}
    )
    if "--iglob" in names or (only and skip):  # then their order and letter case would matter
        only = skip = skip_folders = ()
    deep = recursive and "--files" not in names
    use = Use("", READS, deep=deep, only=only, skip=skip, skip_folders=skip_folders)
    paths = operands if names & {"-e", "-f", "--regexp", "--file", "--files"} else operands[1:]
    if not paths and recursive and not (is_piped and program == "rg"):
        paths = [Word(".")]
    yield from (_Argument(path, use, is_file=True) for path in paths)
    yield from (_Argument(value, Use("", READS), True) for name, value in options if name in ("-f", "--file"))


def _split_options(words: Words, short: str, program: str) -> tuple[list[tuple[str, Word]], list[Word]]:
    """Options with their values, and operands. `short` are the letters that take a value."""
    options, operands, ahead = [], list[Word](), list(reversed(words))
    while ahead:
        word = ahead.pop()
        if word.text == "--":
            operands += reversed(ahead)
            break
        if word.text.startswith("--"):
            name, has_value, value = word.text.partition("=")
            optional = program != "rg" and name == "--color"
            takes_next = bool(ahead and not has_value and not optional and _LONG_WITH_VALUE.fullmatch(name))
            options.append((name, ahead.pop() if takes_next else Word(value, word.known)))
        elif word.text.startswith("-") and len(word.text) > 1:
            for at, letter in enumerate(word.text[1:], 2):
                takes_next = bool(ahead) and letter in short and at == len(word.text)
                options.append(
                    (f"-{letter}", ahead.pop() if takes_next else Word(word.text[at:], word.known))
                )
                if letter in short:
                    break
        else:
            operands.append(word)
    return options, operands


def _found(words: Words, feeds_xargs: bool) -> Iterator[_Argument]:
    words = tuple(word for word in words if word.text not in ("-H", "-L", "-P"))
    texts = [word.text for word in words]
    end = next((at for at, text in enumerate(texts) if text.startswith(("-", "(", "!"))), len(texts))
    opens = feeds_xargs or bool(_FIND_RUNS.intersection(texts))
    edits = "-delete" in texts or (opens and not _WRITERS.isdisjoint(texts))
    only = tuple(texts[at + 1] for at, text in enumerate(texts[:-1]) if text == "-name")
    if not _set("! -not -o -or ,").isdisjoint(texts):
        only = ()
    use = Use("", READS | EDITS if edits else READS, deep=opens or edits, only=only)
    yield from (_Argument(root, use, use.deep) for root in words[:end] or [Word(".")])


def _copied(program: str, words: Words) -> Iterator[_Argument]:
    options, sources = _split_options(words, "t" if program in ("cp", "mv", "ln", "install") else "", program)
    targets = [value for name, value in options if name in ("-t", "--target-directory") and value.text]
    if not targets and len(sources) > 1:
        targets = [sources.pop()]
    # Moving a folder takes its files out from under their rules, and so does a hard link.
    kinds = READS | EDITS if program == "mv" else READS
    yield from (_Argument(source, Use("", kinds, deep=True), is_file=True) for source in sources)
    for target in targets:
        yield _Argument(target, Use("", EDITS), is_file=True)
        for source in sources:
            placed = f"{target.text}/{posixpath.basename(source.text.rstrip('/'))}"
            yield _Argument(Word(placed, target.known and source.known), Use("", EDITS, deep=True))


def _folders(text: str, commands: list[Words], cwd: str, home: str) -> list[str]:
    """Each folder in which a command of the line may run. None if that cannot be known."""
    folders = [cwd]
    for at, words in enumerate(commands):
        program, texts = _program(words), [word.text for word in words]
        if program in ("cd", "pushd"):
            target = next((word for word in words[1:] if not word.text.startswith("-")), Word("~"))
        elif program in ("git", "make", "tar", "env") and "-C" in texts[:-1]:
            target = words[texts.index("-C") + 1]
            if not target.known:  # it may also be another option's letter, as in `git log -C $REV`
                continue
        else:
            continue
        path = _expanded(target, home)
        if re.search(r"[$`*?\[{]", path) and not target.known:
            return []
        reached = [posixpath.normpath(posixpath.join(folder, path)) for folder in folders]
        leaves_for_good = (
            at == 0 and re.fullmatch(r"\s*cd [^\s;&|]+ *(&&[^;&\n]*)+", text) and "||" not in text
        )
        folders = reached if leaves_for_good else list(dict.fromkeys(folders + reached))
        if len(folders) > _MAX_FOLDERS:
            return []
    return folders


def _expanded(word: Word, home: str) -> str:
    text = word.text
    if not word.known:
        text = re.sub(r"^\$(PWD\b|\{PWD\}|\(pwd\))", ".", text.replace('"', ""))
        text = re.sub(r"^\$(HOME\b|\{HOME\})", "~", text)
    return home + text[1:] if home and re.match(r"~(/|$)", text) else text


def _located(argument: _Argument, folder: str, home: str) -> Iterator[Use]:
    word, use = argument.word, argument.use
    text = _expanded(word, home)
    if not word.known and text.startswith(("<(", ">(")):  # its commands are judged by themselves
        return
    if not word.known and (not text or re.search(r"[$`{]", text)):
        if argument.is_file and text not in ("", "{}"):  # those come from xargs and find
            yield use
        text = re.split(r"[$`{][^/]*", text)[-1].lstrip("/")  # `$ROOT/.env` may well be `.env`
    # A path can follow a sign: --file=.env, -f.env, @.env, HEAD:.env.
    inner = re.sub(r"^(-[a-zA-Z](?=[./])|file://|[^=@:]*[=@:]@?)", "", text)
    for path in dict.fromkeys((text, inner)):
        if not path or path.startswith("-") or "\n" in path or _STREAMS.fullmatch(path):
            continue
        is_plain_word = not re.search(r"[./]", path) and not (argument.is_file and use.kinds >= EDITS)
        yield replace(use, path=posixpath.join(folder, path), if_exists=is_plain_word)
        if not word.known and glob.has_magic(path):
            yield replace(use, path=posixpath.join(glob.escape(folder), path), is_glob=True)
