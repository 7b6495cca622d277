"""Training against the clock."""

import logging
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from instanter.models.pi.model import Pi
from instanter.runtime.sampling import FlowSampler
from training.examples import Examples
from training.network import STEPS
from training.objective import Objective, total
from training.optimiser import Optimiser

_WARM_UP_STEPS = 60
_REPORTS = 20

logger = logging.getLogger(__name__)


def trainer(model: Pi, examples: Examples, batch: int) -> Callable[[float], Tensor]:
    """A function that takes one step at a learning rate, and returns the objective's errors."""
    device = examples.ring.device
    objective = Objective(model, examples.prompt_length).to(device)
    optimiser = Optimiser(objective)

    def update() -> Tensor:
        # cuDNN's attention takes seconds to plan each shape.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            errors = objective(examples.batch(torch.randint(examples.count, (batch,), device=device)))
            total(errors).backward()
        optimiser.step()
        return errors.detach()

    run = _captured(update) if device.type == "cuda" else update

    def step(rate: float) -> Tensor:
        optimiser.rate.fill_(rate)
        return run()

    return step


def train(step: Callable[[float], Tensor], seconds: float, rate: float) -> None:
    """The learning rate falls in a line, and reaches zero when the time is up."""
    start, steps, recent, reports = time.monotonic(), 0, [], 0
    while (done := (time.monotonic() - start) / seconds) < 1:
        steps += 1
        recent.append(step(rate * min(1, steps / _WARM_UP_STEPS) * (1 - done)).tolist())
        if not math.isfinite(sum(recent[-1])):
            raise FloatingPointError(f"the errors at step {steps} are {recent[-1]}")
        if done * _REPORTS >= reports:
            means = torch.tensor(recent).mean(0).tolist()
            logger.info(
                "%4.0f s, step %5d: flow %.5f, padding %.5f, spots %.5f, goal %.5f", done * seconds, steps, *means
            )
            recent, reports = [], reports + 1


@torch.no_grad()
def misses(model: Pi, examples: Examples) -> Tensor:
    """How far sampled chunks are from the expert's, [examples, steps], in table units."""
    device = examples.ring.device
    batch = examples.batch(torch.arange(examples.count, device=device))
    lengths = torch.full((examples.count,), examples.prompt_length, device=device)
    noise = torch.randn(examples.count, model.horizon, model.action_width, device=device)
    actions = FlowSampler(model, STEPS)(batch.pixels, batch.tokens, lengths, torch.empty(0), noise)
    return ((actions[..., : batch.actions.shape[-1]] - batch.actions) * examples.action_std).norm(dim=-1)


def _captured(update: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A step is thousands of small kernels, which a GPU runs faster than Python launches them."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            update()
    try:
        with torch.cuda.graph(graph, stream=stream):
            errors = update()
    except RuntimeError:
        logger.exception("The step cannot be captured, so it runs eagerly")
        return update

    def replay() -> Tensor:
        graph.replay()
        return errors

    return replay
