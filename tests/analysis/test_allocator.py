"""The model of the caching allocator, on the cases that make gaps."""

import pytest

from truestep.analysis.memory.allocator import has_room

MB = 1 << 20


def requests(text):
    """Such as "a100 -a": a block of 100 MB, and its freeing."""
    sizes = {}
    for word in text.split():
        name = word.strip("-0123456789")
        sizes.setdefault(name, word[1:].isdigit() and int(word[1:]) * MB)
        yield name, -sizes[name] if word[0] == "-" else sizes[name]


@pytest.mark.parametrize(
    ("text", "least"),
    [
        ("a100 -a b200", 200),  # a free segment goes back
        ("a100 -a b30 c100", 200),  # unless a block has settled in it
        ("a100 -a b30 c30 d40 -b -d -c e100", 100),  # pieces join again
        ("a100 b50 -a -b c40 d100", 150),  # the smallest piece that will do is taken
        ("a4 b4 c4 d4 e4", 20),  # middling blocks share a segment
        ("a1 b1 c1", 4),
    ],
)
def test_the_least_memory_that_will_do(text, least):
    assert has_room(requests(text), least * MB) and not has_room(requests(text), (least - 1) * MB)
