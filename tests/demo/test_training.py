import numpy as np
import pytest
import torch

import instanter
from instanter.demo import CHECKPOINT
from instanter.demo.camera import Camera
from instanter.demo.episode import Episode
from instanter.demo.world import COLOURS, Spots, prompt_for
from instanter.models.pi.weights import PiWeights
from instanter.runtime.sampling import FlowSampler
from training.examples import HORIZON, Examples, expert
from training.export import export
from training.loop import misses, trainer
from training.network import CONFIG, STEPS, untrained
from training.objective import total


@pytest.fixture(scope="module")
def examples():
    return Examples(6, 0, "cpu")


def test_the_expert_does_the_task():
    for seed in range(20):
        episode = Episode(seed)
        spot = list(COLOURS).index(episode.target)
        while not episode.over:
            goal = Spots(*(each[spot] for each in episode.spots(episode.ticks)))
            episode.step(*expert(goal, episode.path[-1], steps=1))
        assert episode.success


def test_steps_move_every_weight_and_lower_the_loss(examples):
    torch.manual_seed(0)
    model = untrained()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    step = trainer(model, examples, batch=4)
    losses = [total(step(1e-3)).item() for _ in range(16)]
    assert np.mean(losses[-4:]) < 0.8 * np.mean(losses[:4])
    assert [name for name, value in model.state_dict().items() if torch.equal(value, before[name])] == []


@torch.no_grad()
def test_an_export_acts_as_in_training(examples, tmp_path):
    """Covers the renderer in both libraries, the prompt, the scaling and every tensor's name."""
    torch.manual_seed(0)
    model = untrained()
    for parameter in model.parameters():
        parameter.copy_((parameter + 0.02 * torch.randn_like(parameter)).bfloat16())
    export(model, examples, tmp_path)
    assert PiWeights(tmp_path).config == CONFIG

    batch, noise = examples.batch(torch.arange(6)), torch.randn(6, HORIZON, CONFIG.action_width)
    lengths = torch.full((6,), examples.prompt_length)
    scaled = FlowSampler(model, STEPS)(batch.pixels, batch.tokens, lengths, torch.empty(0), noise)[..., :2]
    expected = scaled * examples.action_std + examples.action_mean + examples.ring[:, None]
    policy = instanter.load_model(tmp_path, hardware="cpu")
    for row, ring in enumerate(examples.ring.numpy()):
        frame = Camera().render(Spots(*(each[row].numpy() for each in examples.spots)), ring).astype(np.uint8)
        prompt = prompt_for(list(COLOURS)[examples.target[row]])
        actions = policy.predict({"top": frame}, prompt, ring, noise=noise[row])
        np.testing.assert_allclose(actions, expected[row], atol=1e-4)


def test_the_shipped_weights_fit_the_script():
    """Fails if the task, the camera or the network changes and the policy is not trained again."""
    torch.manual_seed(0)
    model, examples = untrained(), Examples(32, 1, "cpu")
    model.load_state_dict(dict(PiWeights(CHECKPOINT).tensors("cpu")))
    # The weights expect the scaling that they were trained with, which so few scenes only approximate.
    trained = Examples(20_000, 0, "cpu")
    examples.action_mean, examples.action_std = trained.action_mean, trained.action_std
    assert misses(model, examples).mean() < 0.04
