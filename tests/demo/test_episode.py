import numpy as np
import pytest

from instanter.client import Tick
from instanter.demo.camera import SIZE, Camera
from instanter.demo.episode import HOLD_TICKS, LIMIT_TICKS, Episode
from instanter.demo.trials import Trial, score
from instanter.demo.world import COLOURS, Spots, prompt_for

NAMES = list(COLOURS)


def chase(episode, colour, ticks=LIMIT_TICKS, lag=0):
    for _ in range(ticks):
        if not episode.over:
            episode.step(episode.spots(episode.ticks + 1 - lag).now[NAMES.index(colour)])
    return episode


@pytest.mark.parametrize("colour", NAMES)
def test_only_the_named_spot_counts(colour):
    for seed in range(10):
        episode = chase(Episode(seed), colour)
        assert episode.caught == colour
        assert episode.success == (episode.prompt == prompt_for(colour))
        assert episode.ticks >= HOLD_TICKS


def test_touching_every_spot_does_not_count():
    for seed in range(10):
        episode = Episode(seed)
        for colour in NAMES * 3:
            chase(episode, colour, HOLD_TICKS - 1)
        assert (episode.ticks, episode.success) == (LIMIT_TICKS, False)


def test_the_task_needs_timing():
    assert sum(chase(Episode(seed), Episode(seed).target, lag=15).success for seed in range(40)) <= 4


def test_a_misled_episode_differs_only_in_its_prompt():
    for seed in range(20):
        plain, misled = Episode(seed), Episode(seed, misled=True)
        assert plain.target == misled.target and plain.prompt != misled.prompt
        np.testing.assert_array_equal(plain.observe()[0]["top"], misled.observe()[0]["top"])


def test_the_ring_has_a_top_speed_and_stays_on_the_table():
    episode = Episode(0)
    for _ in range(60):
        episode.step(np.array([50.0, -50.0]))
    assert np.linalg.norm(np.diff(episode.path, axis=0), axis=1).max() == pytest.approx(0.06, rel=1e-4)
    assert episode.path[-1].tolist() == [1, -1]


def test_a_frame_places_a_spot_to_a_fraction_of_a_pixel():
    now = np.array([[0.313, -0.427], *[[5, 5]] * 3], np.float32)
    frame = Camera().render(Spots(now, now * np.tan(-1.3 * 0.35 / 2)), np.array([5.0, 5.0]))
    red = frame[..., 0] - frame[0, 0, 0]
    row, column = (np.indices(red.shape) * red).sum((1, 2)) / red.sum()
    np.testing.assert_allclose([(column + 0.5) * 2 / SIZE - 1, 1 - (row + 0.5) * 2 / SIZE], now[0], atol=0.1 / SIZE)


def test_the_score_tells_seams_and_holds_from_the_rest():
    episode, ticks = Episode(0), []
    for index, x in enumerate([0, 0.01, 0.02, 0.02, 0.07, 0.08, 0.09]):
        episode.step(np.array([x, 0]))
        ticks.append(Tick(index, held=index == 3, seam=index == 4, limited=False, latency=0.03 if index == 4 else None))
    result = score([Trial(episode, ticks)])
    assert result["step_p99"] == pytest.approx({"seams": 0.05, "inside": 0.01}, rel=1e-4)
    assert result["bend_p99"] == pytest.approx({"seams": 0.0499, "inside": 0}, abs=1e-6)
    assert (result["empty_ticks"], result["seams"], result["success_rate"]) == (1, 1, 0)
    assert result["latency_ms"]["median"] == pytest.approx(30)
