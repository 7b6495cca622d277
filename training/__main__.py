"""Train the demo's policy for a fixed time, and write it as a LeRobot folder."""

import argparse
import logging
from pathlib import Path

import torch

from instanter.models.pi.weights import PiWeights
from training.examples import Examples
from training.export import export
from training.loop import misses, train, trainer
from training.network import untrained


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m training", description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="the folder to write")
    parser.add_argument("--start", type=Path, help="a folder written earlier, to train further")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--rate", type=float, default=3e-3, help="the peak learning rate")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--scenes", type=int, default=2_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda")
    given = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    given.output.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(given.seed)
    torch.set_float32_matmul_precision("high")
    model, examples = untrained().to(given.device), Examples(given.scenes, given.seed, given.device)
    if given.start:
        model.load_state_dict(dict(PiWeights(given.start).tensors(given.device)))
    train(trainer(model, examples, given.batch), given.seconds, given.rate)
    export(model, examples, given.output)

    missed = misses(model, Examples(4 * given.batch, given.seed + 1, given.device))
    logging.info("Distance from the expert on new scenes: mean %.4f, p99 %.4f", missed.mean(), missed.quantile(0.99))


if __name__ == "__main__":
    main()
