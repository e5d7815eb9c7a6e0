"""Texts of varied lengths, from Python's own manual."""

import re
from pydoc_data.topics import topics

MANUAL = " ".join(" ".join(topics.values()).split())


def prose(rng, count):
    """Sentences of Python's language reference, without its code and tables."""
    sentences = set(re.split(r"(?<=[.:?]) (?=[A-Z])", MANUAL))
    plain = [text for text in sorted(sentences) if not re.search(r">>>|\||[-=*]{3}|::=", text)]
    plain = [text for text in plain if len(text) <= 300]  # the longer ones are lists
    return rng.choice(plain, count, replace=len(plain) < count).tolist()


def words(rng, count):
    """From 3 to 40 of its words, drawn at random. Sorting by characters suits these well."""
    pool = re.findall(r"\b[a-z]+\b", MANUAL)
    places = [rng.integers(len(pool), size=rng.integers(3, 41)) for _ in range(count)]
    return [" ".join(pool[place] for place in sentence) for sentence in places]
