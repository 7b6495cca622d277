"""Serve a very small Pi0.5 on the CPU for a long time, to clients that reconnect, give up on calls and get killed.

    python -m benchmarks.soak [--requests 100000] [--reconnects 1000]

Every reply is compared with what the same policy gives in this process. The server is stopped and killed both before
and after the long stretch, which one server process runs whole so that a leak has time to show. It needs Linux, and
exits 1 if a reply is wrong, a client does not resume, or memory grows by more than 2%.
"""

import argparse
import json
import logging
import multiprocessing
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import instanter
from instanter.client import Controller, UnavailableError, connect

SOURCE = Path(__file__).parents[1] / "tests" / "cases" / "pi05-lerobot-one-camera"
IMAGE, STEPS, CASES, TOLERANCE = 28, 2, 256, 1e-3
COUNTS = ("replies", "wrong", "reconnects", "unavailable")
ROLES = ("controller", "steady", "steady", "steady", "victim", "victim")
SPAWN = multiprocessing.get_context("spawn")


def write_checkpoint(folder):
    """The golden case cut down to one layer a tower and four patches a frame."""
    from safetensors.torch import load_file, save_file  # Not at the top, which the clients run too.

    shutil.copytree(SOURCE / "checkpoint", folder)
    tensors = {
        name: tensor[: (IMAGE // 14) ** 2] if "position_embedding" in name else tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
        if ".layers." not in name or ".layers.0." in name
    }
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config.update(image_resolution=[IMAGE, IMAGE], num_inference_steps=STEPS)
    (folder / "config.json").write_text(json.dumps(config))


def make_cases(checkpoint):
    """Requests, half of them guided, each with its right answer."""
    policy = instanter.load_model(checkpoint, hardware="cpu", tokenizer=SOURCE / "tokenizer", lerobot_version="0.6")
    numbers, cases = np.random.default_rng(0), []
    for index in range(CASES):
        request = {
            "images": {"front": numbers.integers(0, 256, (IMAGE, IMAGE + index % 5, 3), np.uint8)},
            "prompt": " ".join(numbers.choice(["pick", "up", "the", "red", "cube"], 1 + index % 4)),
            "state": numbers.normal(0, 20, len(policy.spec.state_names)),
            "seed": index,
            "guidance": instanter.Guidance(cases[-1][1][2:], delay=index % 3) if index % 2 else None,
        }
        cases.append((request, policy.predict(**request)))
    answers = np.array([answer for _, answer in cases])
    if (agree(answers[:, None], answers).sum(axis=0) != 1).any():
        raise SystemExit("two cases have the same answer, so a swapped reply could pass")
    return cases


def agree(actions, expected):
    return np.abs(actions - expected).max(axis=(-2, -1)) <= TOLERANCE * np.abs(expected).max(axis=(-2, -1))


class Checker:
    """A policy that answers any observation by putting a random case to the server, and checks the reply."""

    def __init__(self, url, cases, counts, reconnect_chance):
        self.url, self.cases, self.counts, self.reconnect_chance = url, cases, counts, reconnect_chance
        self.remote = connect(url, timeout=300)
        self.spec = self.remote.spec

    def count(self, name):
        self.counts[COUNTS.index(name)] += 1

    def predict(self, *observation, **options):
        if random.random() < self.reconnect_chance:
            self.remote.close()
            self.remote = connect(self.url, timeout=300)
            self.count("reconnects")
        request, expected = random.choice(self.cases)
        try:
            # A call given up leaves a reply on its way, which no later call may receive.
            actions = self.remote.predict(**request, timeout=0.002 if random.random() < 0.002 else 10)
        except UnavailableError:
            self.count("unavailable")
            raise
        self.count("replies")
        if not agree(actions, expected):
            self.count("wrong")
        return actions


def run_client(role, *arguments):
    policy = Checker(*arguments)
    if role == "controller":
        logging.getLogger("instanter.client").setLevel(logging.ERROR)
        controller = Controller(policy, lambda: ({}, None), rate=100, hold="repeat", patience=300)
        while True:
            controller.next_action()
    while True:
        try:
            policy.predict()
        except UnavailableError:
            time.sleep(0.05)


def memory(process):
    """Resident MiB that no file backs. Counting the libraries' pages too would make any growth look smaller."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return int(fields["RssAnon"].split()[0]) / 1024


class Soak:
    def __init__(self, checkpoint, reconnect_chance):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.checkpoint, self.cases, self.reconnect_chance = checkpoint, make_cases(checkpoint), reconnect_chance
        # Each has one writer and no lock, so a kill cannot leave it held.
        self.counts = [SPAWN.RawArray("q", len(COUNTS)) for _ in ROLES]
        self.server, self.clients, self.kills, self.restarts = None, {}, 0, 0

    def start_server(self):
        command = [sys.executable, "-m", "instanter", "serve", self.checkpoint, "--hardware", "cpu", "--max-batch", "4"]
        command += ["--tokenizer", SOURCE / "tokenizer", "--lerobot-version", "0.6", "--port", str(self.port)]
        self.server = subprocess.Popen(command, stdout=sys.stderr)

    def start_client(self, slot):
        arguments = (ROLES[slot], f"ws://127.0.0.1:{self.port}", self.cases, self.counts[slot], self.reconnect_chance)
        client = SPAWN.Process(target=run_client, args=arguments, daemon=True)
        client.start()
        self.clients[slot] = client

    def stop(self):
        for client in self.clients.values():
            client.kill()
            client.join()
        if self.server is not None:
            self.server.kill()
            self.server.wait()

    def totals(self):
        return dict(zip(COUNTS, np.sum([list(each) for each in self.counts], axis=0).tolist(), strict=True))

    def wait_for_every_client(self):
        """Two replies each, since the first may be one that was on its way."""
        goals, deadline = [each[0] + 2 for each in self.counts], time.monotonic() + 120
        while waiting := [slot for slot, goal in enumerate(goals) if self.counts[slot][0] < goal]:
            ended = [slot for slot, client in self.clients.items() if not client.is_alive()]
            if ended or self.server.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"clients {waiting} did not resume; ended: {ended}; server exit: {self.server.poll()}")
            time.sleep(0.01)

    def restart_server(self):
        for how in (signal.SIGTERM, signal.SIGKILL):
            self.server.send_signal(how)
            self.server.wait(60)
            self.start_server()
            self.wait_for_every_client()
            self.restarts += 1

    def run(self, replies, reconnects=0):
        """Kills clients at random until that many more of each have been counted. Returns what was counted."""
        before = self.totals()
        while True:
            time.sleep(random.uniform(0, 6))
            slot = random.choice([slot for slot, role in enumerate(ROLES) if role == "victim"])
            self.clients[slot].kill()
            self.clients[slot].join()
            self.kills += 1
            self.start_client(slot)
            self.wait_for_every_client()
            counted = {name: count - before[name] for name, count in self.totals().items()}
            print(f"{counted}, server {memory(self.server):.1f} MiB", file=sys.stderr)
            if counted["replies"] >= replies and counted["reconnects"] >= reconnects:
                return counted

    def measure(self, requests, reconnects):
        self.start_server()
        for slot in range(len(ROLES)):
            self.start_client(slot)
        self.wait_for_every_client()
        self.restart_server()
        self.run(requests // 10)
        lasting = {f"{role} {slot}": self.clients[slot] for slot, role in enumerate(ROLES) if role != "victim"}
        warm = {name: memory(process) for name, process in {"server": self.server, **lasting}.items()}
        stretch = self.run(requests, reconnects)
        end = {"server": memory(self.server)}
        self.restart_server()
        end |= {name: memory(process) for name, process in lasting.items()}
        return {
            "total": self.totals() | {"clients_killed": self.kills, "server_restarts": self.restarts},
            "after_warm_up": stretch,
            "memory_mib": {name: [round(warm[name], 2), round(end[name], 2)] for name in warm},
            "worst_growth": round(max(end[name] / warm[name] - 1 for name in warm), 5),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--reconnects", type=int, default=1000)
    given, began = parser.parse_args(), time.monotonic()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        write_checkpoint(checkpoint := Path(folder) / "checkpoint")
        soak = Soak(checkpoint, 1.1 * given.reconnects / given.requests)
        cleanup.callback(soak.stop)
        report = soak.measure(given.requests, given.reconnects)
    print(json.dumps(report | {"seconds": round(time.monotonic() - began)}, indent=2))
    sys.exit(report["total"]["wrong"] > 0 or report["worst_growth"] > 0.02)


if __name__ == "__main__":
    main()
