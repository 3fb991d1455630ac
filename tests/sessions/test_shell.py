"""Compares what `split` finds with what the real Bash runs, on lines with awkward pieces put in."""

import random
import shutil
import subprocess

from sandlot_server.policy import shell
from sandlot_server.policy.shell import UNKNOWN, Word, split

PIECES = [
    *[
        "good",
        "good",
        "good a",
        "bad",
        "bad",
        " ",
        " ",
        " ",
        "\n",
        ";",
        "&&",
        "|",
        "'",
        '"',
        "\\",
        "\\\n",
        "#",
    ],
    *["$(", ")", "(", "`", "{ ", "; }", "${a:-", "}", "$", "$a", "$'", "<<E", "<<'E'", "\nE", "\nE\n", "<<<"],
    *[">", ">f", "2>&1", ">/dev/null", "=", "!", "\t", "\u00a0", "é", "-", "<("],
]
# With no PATH, these two are the only programs, and `bad` leaves a file behind.
PRELUDE = 'PATH=; good() { :; }; bad() { echo bad >> ran; }; eval "$1"; wait'


# Harmless as they stand, and one slip from running `bad`.
NEAR_MISSES = [
    *["good 'a;bad'", 'good "a;bad"', "good # ;bad", "good \\;bad", "good $'\\';bad'", "good '>f' ${a} bad"],
    *["good <<'E'\n$(bad)\nE\ngood", "good <<E\nbad\nE", "good <<-E | good\n\t'\n\tE\ngood ';bad'"],
    *["good \"$(good ';bad')\"", "good `good ';bad'`", 'good "\\$(bad)"', "good 2>&1 | good bad >/dev/null"],
]


def lines(seed, count):
    choose = random.Random(seed)
    for _ in range(count):
        text = choose.choice(NEAR_MISSES)
        for _ in range(choose.randint(1, 3)):
            at = choose.randint(len("good"), len(text))
            text = text[:at] + choose.choice(PIECES) + text[at + choose.randint(0, 1) :]
        yield text


def disagreements(seed, count, folder):
    """Runs the lines that seem not to run `bad` or write a file. Gives those that did, and how many ran."""
    wrong, tried = [], 0
    for text in lines(seed, count):
        line = split(text)
        if line.does_more or any(not words[0].known or words[0].text == "bad" for words in line.commands):
            continue
        tried += 1
        argv = [shutil.which("bash"), "--norc", "-c", PRELUDE, "bash", text]
        subprocess.run(argv, cwd=folder, env={}, stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
        for trace in folder.iterdir():
            wrong.append(text)
            trace.unlink()
    return wrong, tried


def test_bash_does_nothing_that_split_missed(tmp_path):
    wrong, tried = disagreements(seed=1, count=1000, folder=tmp_path)
    assert wrong == []
    assert tried > 100


def test_words_lose_their_quotes_and_expansions_are_marked():
    line = split("""a 'b c' "d\\"e" f\\ g $h > out""")
    assert line.commands == [(Word("a"), Word("b c"), Word('d"e'), Word("f g"), Word("$h", known=False))]
    assert (line.redirections, line.does_more) == ([(Word("out"), True)], True)


def test_a_long_document_in_any_script_is_understood():
    line = split("cat <<'E'\n" + "| é | 語 | a << b |\n" * 2000 + "E\nls")
    assert line.commands == [(Word("cat"),), (Word("ls"),)]


def test_a_long_pipeline_is_given_up_however_fast_the_machine_is(monkeypatch):
    monkeypatch.setattr(shell, "MAX_SECONDS", 1000)
    assert shell._parse(b"ls|" * 4000) is None


def test_the_parser_works_on_after_giving_up():
    assert split("ls|" * 50_000).commands == [UNKNOWN]
    assert split("ls").commands == [(Word("ls"),)]
