import numpy as np
import pytest
import torch

from instanter import InstanterError
from instanter.bench.generated import random_weights
from instanter.layers.sizes import GemmaSizes, SiglipSizes
from instanter.models.pi_fast.config import FastConfig
from instanter.models.pi_fast.model import PiFast
from instanter.models.reply import Reply
from instanter.robots.fast.grammar import ActionGrammar
from instanter.runtime.decoding import Decoder

VISION = SiglipSizes(width=16, depth=1, heads=2, hidden=16, patch=4, image=8)
LANGUAGE = GemmaSizes(width=32, depth=2, hidden=48, heads=4, head_size=16)
PIECES = [b"a", b"bb", b"ccccc", "é".encode(), b"\xc3", b"\xa9", b"\xa9d", b"\xe2\x82", b"\xac", b"\xff"]
IDS = tuple(range(40, 30, -1))

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def model_of(reply, **conventions):
    model = PiFast(FastConfig(VISION, LANGUAGE, 50, **conventions), reply)
    model.load_state_dict(dict(random_weights(model, "cpu")))
    return model


def prompts(count):
    torch.manual_seed(0)
    return torch.randn(count, 4, 32), torch.randint(50, (count, 9)), torch.randint(4, 10, (count,))


@pytest.mark.parametrize("budget", [3, 5, 40])
def test_every_constrained_reply_has_exactly_its_coefficients_and_is_what_it_would_be_alone(budget):
    decoder, inputs = Decoder(model_of(Reply(budget, IDS, ActionGrammar(PIECES, 12, budget)))), prompts(8)
    replies = decoder(*inputs)
    assert len({tuple(each) for each in replies}) > 1
    for index, reply in enumerate(replies):
        assert len(reply) <= budget and len(b"".join(PIECES[IDS.index(each)] for each in reply).decode()) == 12
        np.testing.assert_array_equal(decoder(*(each[index : index + 1] for each in inputs))[0], reply)


def test_a_free_reply_ends_at_its_first_stop_or_its_budget():
    inputs = prompts(4)
    free = Decoder(model_of(Reply(6)))(*inputs)
    assert [len(each) for each in free] == [6] * 4
    stop = int(free[0][2])
    for whole, cut in zip(free, Decoder(model_of(Reply(6, stops=(stop,))))(*inputs), strict=True):
        assert cut.tolist() == whole[: [*whole.tolist(), stop].index(stop) + 1].tolist()


@pytest.mark.parametrize("skipped", [0, 1])
def test_an_opening_in_the_prompt_is_read_as_if_it_had_been_written(skipped):
    (pictures, tokens, _), lengths = prompts(2), torch.tensor([4, 6])
    decoder = Decoder(model_of(Reply(8), skipped=skipped))
    logits, contexts = decoder.model.prefill(pictures, tokens, lengths)
    progress = decoder.room(contexts)
    decoder.begin(progress, logits, contexts)
    for offset in range(3):
        progress.token.copy_(tokens[[0, 1], lengths + offset])
        logits = decoder.advance(progress)
    at_once, _ = model_of(Reply(8), skipped=skipped, opening=3).prefill(pictures, tokens, lengths + 3)
    torch.testing.assert_close(at_once, logits, atol=1e-4, rtol=0)


def test_logits_that_are_not_finite_fail_their_own_request_alone():
    decoder, inputs = Decoder(model_of(Reply(20, IDS, ActionGrammar(PIECES, 12, 20)))), prompts(2)
    expected = decoder(*inputs)[1]
    inputs[0][0, 0, 0] = torch.nan
    failure, other = decoder(*inputs)
    assert isinstance(failure, InstanterError) and "NaN" in str(failure)
    np.testing.assert_array_equal(other, expected)
