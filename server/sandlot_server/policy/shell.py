"""Finds the simple commands of a shell line, and says where it cannot be sure.

tree-sitter's grammar and Bash disagree in corners. So whatever is not plainly understood is reported as
UNKNOWN, a command about which nothing is known.
"""

import functools
import re
import time
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

_MAX_LINE_BYTES = 256 << 10
_MAX_NODES = 5_000
_MAX_PROGRESS_REPORTS = 500  # twice what that many nodes take
MAX_SECONDS = 0.25  # of CPU time

# These only arrange commands or are parts of words: allowing their commands allows all that they do.
_PLAIN_NODES = re.compile(
    "program|list|pipeline|subshell|redirected_statement|negated_command|if_statement|elif_clause|else_clause"
    "|while_statement|do_group|command_substitution|process_substitution|command_name|concatenation|number"
    "|string|raw_string|ansi_c_string|simple_expansion|variable_name|special_variable_name|brace_expression"
    "|file_descriptor|herestring_redirect|heredoc_start|heredoc_body|heredoc_content|heredoc_end"
)
_KEYWORDS = re.compile(r"[{}!]|then|do|done|fi|else|elif|esac|if|while|until|for|case|function")
# Characters that only the grammar takes for blanks, and an operator that Bash joins across two lines.
_MISREAD = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\ufeff]|[$<>(]\\\n")
_BLANKS = re.compile(rb"(?:\\\n)*+[ \t](?:[ \t]|\\\n)*+")
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_SUBSTITUTION = re.compile(r"`|[$<>]\(|\$\[")


@dataclass(frozen=True)
class Word:
    text: str  # without its quotes
    known: bool = True  # False if the shell expands it; the text is then as it was written


Words = tuple[Word, ...]
UNKNOWN: Words = (Word("", known=False),)


@dataclass
class Line:
    commands: list[Words] = field(default_factory=list)
    piped: list[Words] = field(default_factory=list)  # those of the commands whose input is a pipe
    redirections: list[tuple[Word, bool]] = field(default_factory=list)  # a file, and whether it is written
    does_more: bool = False  # than run its commands: it assigns, redirects, defines a function, ...


def split(text: str) -> Line:
    source = text.encode(errors="replace")
    root = _parse(source) if len(source) <= _MAX_LINE_BYTES else None
    if root is None or root.descendant_count > _MAX_NODES:
        return Line([UNKNOWN])
    line = Line()
    sure = not root.has_error and not _MISREAD.search(text)
    sure &= not source[: root.start_byte].strip()
    pending = [root]
    while pending:
        node = pending.pop()
        if node.is_named:
            sure &= _visit(node, source, line)
            pending += reversed(node.children)
    if not sure:
        line.commands.append(UNKNOWN)
    return line


def _parse(source: bytes) -> "Node | None":
    """Gives up on the lines that take the parser quadratic time, such as thousands of pipes.

    Time alone is no bound: at the end of an unfinished pipeline, one step takes quadratic memory.
    """
    parser, reports = _parser(), count()
    deadline = time.thread_time() + MAX_SECONDS
    try:
        tree = parser.parse(
            lambda at, _: source[at : at + 4096],
            progress_callback=lambda *_: (
                next(reports) > _MAX_PROGRESS_REPORTS or time.thread_time() > deadline
            ),
        )
    except ValueError:
        parser.reset()
        return None
    return tree.root_node


@functools.cache
def _parser() -> "Parser":
    import tree_sitter
    import tree_sitter_bash

    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))


def _visit(node: "Node", source: bytes, line: Line) -> bool:
    """Adds what the node itself does. False if Bash may read it differently."""
    match node.type:
        case "command":
            parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
            words = tuple(map(_word, parts))
            if words:
                line.commands.append(words)
                if node.prev_sibling and node.prev_sibling.type in ("|", "|&"):
                    line.piped.append(words)
            is_keyword = bool(parts and _KEYWORDS.fullmatch(_text(parts[0])))
            has_subshell = any(child.type == "subshell" for child in node.children)
            return _on_one_line(node, source) and not is_keyword and not has_subshell
        case "declaration_command" | "unset_command":
            line.commands.append((Word(_text(node.children[0])), *map(_word, node.children[1:])))
            return _on_one_line(node, source)
        case "file_redirect":
            return _visit_redirect(node, source, line)
        case "heredoc_redirect":
            return _is_plain_heredoc(node, source)
        case "word":
            return not re.search(r"[\s;&|<>()`'\"]", _ESCAPE.sub("", _text(node)), re.ASCII)
        case "string_content":
            return not _SUBSTITUTION.search(_ESCAPE.sub("", _text(node)).replace("<(", "").replace(">(", ""))
        case "comment":
            before = source[max(node.start_byte - 2, 0) : node.start_byte]
            return not before or (before[-1:] in b" \t\n;" and before[:-1] != b"\\")
        case "expansion":
            line.does_more |= not re.fullmatch(r"\$\{\w+\}", _text(node))
            return not re.search(r"[`(\['\"\\]", re.sub(r"\[[@*\d]\]", "", _text(node)))
        case "command_substitution" if _text(node).lstrip().startswith(("`", "$`")):
            # Between backquotes, Bash looks for the end before it looks at quotes and comments.
            return not re.search(r"[\\`#]", _text(node).lstrip()[1:-1])
        case "simple_expansion":
            return bool(re.fullmatch(r"\s*\$(\w+|[*@#?$!-])", _text(node)))
        case "ansi_c_string":
            return bool(re.fullmatch(r"\$'(?:[^'\\]|\\.)*+'", _text(node), re.DOTALL))
        case "concatenation":
            return all(left.end_byte == right.start_byte for left, right in pairwise(node.children))
        case "compound_statement":
            line.does_more |= node.children[0].type != "{"
        case "regex" | "extglob_pattern":
            line.does_more = True
            return not _SUBSTITUTION.search(_text(node))
        case kind if not _PLAIN_NODES.fullmatch(kind):
            line.does_more = True
    return True


def _visit_redirect(node: "Node", source: bytes, line: Line) -> bool:
    operator = next((child.type for child in node.children if not child.is_named), "")
    targets = [_word(target) for target in node.children_by_field_name("destination")]
    for target in targets[:1]:
        is_descriptor = operator in (">&", "<&") and re.fullmatch(r"[0-9]+|-", target.text)
        if not is_descriptor and target.text != "/dev/null":
            line.does_more = True
            line.redirections.append((target, operator != "<"))
    # The grammar takes arguments that follow a redirection for further targets.
    return len(targets) == (0 if operator.endswith("-") else 1) and b"\n" not in (node.text or b"")


def _is_plain_heredoc(node: "Node", source: bytes) -> bool:
    parts = {child.type: child for child in node.children}
    if node.children_by_field_name("argument") or not {"heredoc_start", "heredoc_end"} <= parts.keys():
        return False
    start, end = parts["heredoc_start"], parts["heredoc_end"]
    marker = re.fullmatch(r"(['\"]?)([\w-]+)\1", _text(start))
    if not marker or _text(end) != marker[2]:
        return False
    rest_of_line = source[end.end_byte :].partition(b"\n")[0]
    first, *body = (source[start.end_byte : end.end_byte] + rest_of_line).decode().split("\n")
    lines = [text.lstrip("\t") for text in body] if "<<-" in parts else body
    if marker[2] not in lines or lines.index(marker[2]) != len(lines) - 1 or first.endswith("\\"):
        return False
    return bool(marker[1]) or not re.search(r"`|\$[(\[]|\$\{\w*+[^}]|\\\n", "\n".join(lines))


def _on_one_line(node: "Node", source: bytes) -> bool:
    """Whether blanks, and nothing else, part the words of a command."""
    return all(
        _BLANKS.fullmatch(source, left.end_byte, right.start_byte)
        or (left.end_byte == right.start_byte and right.type.endswith("_redirect"))
        for left, right in pairwise(node.children)
    )


def _word(node: "Node") -> Word:
    text = _text(node)
    match node.type:
        case "word" | "number" | "variable_name" if not node.children:
            expands = re.search(r"[*?\[{$]", _ESCAPE.sub("", text))
            return Word(_ESCAPE.sub(r"\1", text.replace("\\\n", "")), known=not expands)
        case "raw_string":
            return Word(text[1:-1])
        case "string" if all(child.type == "string_content" for child in node.named_children):
            return Word(re.sub(r'\\([$`"\\])|\\\n', r"\1", text[1:-1]))
        case "command_name" | "concatenation":
            parts = [_word(child) for child in node.children]
            return Word("".join(part.text for part in parts), all(part.known for part in parts))
    return Word(text, known=False)


def _text(node: "Node") -> str:
    return (node.text or b"").decode(errors="replace")
