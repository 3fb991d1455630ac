"""Ranks texts by the words that they share with a task: the cosine of TF-IDF vectors."""

import math
import re
from collections import Counter
from collections.abc import Sequence

# Scripts that put no spaces between words count by the character.
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\W_\u2e80-\u9fff]+")
_COMMON_TEXT = (
    "a an and are as at be by can do for from how i in is it me my of on or please that the this to we what "
    "with you"
)
_COMMON = frozenset(_COMMON_TEXT.split())
_COMPARED_CHARS = 20_000


def most_similar(task: str, texts: Sequence[str], count: int) -> list[int]:
    """The places of the best texts, best first. One that shares no word is never among them."""
    bags = [_words(text) for text in texts]
    spread = Counter(word for bag in bags for word in bag)

    def vector(bag: Counter[str]) -> dict[str, float]:
        weights = {
            word: (1 + math.log(times)) * math.log(1 + (1 + len(bags)) / (1 + spread[word]))
            for word, times in bag.items()
        }
        length = math.hypot(*weights.values())
        return {word: weight / length for word, weight in weights.items()}

    wanted = vector(_words(task))
    scores = [sum(weight * wanted.get(word, 0) for word, weight in vector(bag).items()) for bag in bags]
    return sorted((at for at, score in enumerate(scores) if score), key=lambda at: -scores[at])[:count]


def _words(text: str) -> Counter[str]:
    words = _WORD.findall(text[:_COMPARED_CHARS].casefold())
    return Counter(word.removesuffix("s") or word for word in words if word not in _COMMON)
