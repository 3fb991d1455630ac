import random

from sandlot_server.masking.masker import MASK, Masker

KEY = random.Random(1).randbytes(3200).hex("\n", 32)
LINES = KEY.splitlines()


def test_the_index_finds_each_line_and_each_short_secret_however_a_stream_is_cut():
    masker = Masker([KEY, "hunter2"])
    text = f"{'.' * 65_520}{LINES[3]} and hunter2, {LINES[77]}."
    expected = f"{'.' * 65_520}{MASK} and {MASK}, {MASK}."
    assert masker.text(text) == expected and masker.text(KEY) == MASK
    assert LINES[3].encode() not in masker.file(text.encode()) and len(masker.spans(text.encode())) == 3
    for cut in range(65_520, len(text)):
        shown, held = masker.stream(text[:cut])
        assert shown + masker.text(held + text[cut:]) == expected
