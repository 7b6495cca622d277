from itertools import product

import numpy as np
import pytest

from instanter import CheckpointError
from instanter.robots.fast.grammar import ActionGrammar
from tests.golden import read_case
from tests.robots.fast.test_tokens import CASE, FAST, action_tokens


@pytest.mark.parametrize("budget", [12, 30, 253])
def test_any_allowed_choices_give_a_whole_chunk_within_the_budget(budget):
    grammar, random = ActionGrammar(FAST.pieces, 70, budget), np.random.default_rng(0)
    for _ in range(50):
        place, tokens = grammar.start, []
        while (allowed := np.flatnonzero(grammar.allowed(place))).size:
            tokens.append(int(random.choice(allowed)))
            place = grammar.after(place, tokens[-1])
        assert len(tokens) <= budget and FAST.decode(tokens, 10, 7).shape == (10, 7)


def accepts(grammar, tokens):
    place = grammar.start
    for token in tokens:
        if not grammar.allowed(place)[token]:
            return False
        place = grammar.after(place, token)
    return not grammar.allowed(place).any()


def test_openpis_own_chunks_are_allowed():
    assert all(accepts(ActionGrammar(FAST.pieces, 70, 253), action_tokens(call)) for call in read_case(CASE)["calls"])


@pytest.mark.parametrize("coefficients", [1, 2, 3])
def test_it_accepts_exactly_what_python_decodes_to_that_length(coefficients):
    pieces = [b"a", b"\xc2", b"\x80", b"\xa0b", b"\xe0", b"\xed", b"\xa0", b"\xf0\x90", b"\xf4", b"\xc0"]
    grammar = ActionGrammar(pieces, coefficients, 4)
    for tokens in (each for count in range(5) for each in product(range(len(pieces)), repeat=count)):
        text = b"".join(pieces[token] for token in tokens).decode(errors="replace")
        assert accepts(grammar, tokens) == (len(text) == coefficients and "\ufffd" not in text)


def test_a_budget_that_no_chunk_fits_is_refused():
    with pytest.raises(CheckpointError, match="cannot write 5 coefficients in 9 tokens"):
        ActionGrammar([b"ab", b"\xc2"], 5, 9)
