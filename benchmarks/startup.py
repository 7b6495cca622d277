"""The time from a new process to a ready policy, and the memory that loading takes.

    python -m benchmarks.startup CHECKPOINT [OPTION=VALUE ...]

For a cold start, set TRITON_CACHE_DIR to an empty folder.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

import instanter


def anonymous_bytes() -> int:
    """Resident memory that no file backs, pinned buffers included."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssShmem"))


def process_age() -> float:
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def main(checkpoint: str, *options: str) -> None:
    samples: list[int] = []

    def watch() -> None:
        while True:
            samples.append(anonymous_bytes())
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    policy = instanter.load_model(checkpoint, **dict(option.split("=", 1) for option in options))
    ready = process_age()
    import torch

    free, total = torch.cuda.mem_get_info()
    gigabytes = {
        "host_peak": max(samples),
        "host_when_ready": anonymous_bytes(),
        "gpu_peak_reserved": torch.cuda.max_memory_reserved(),
        "gpu_reserved": torch.cuda.memory_reserved(),
        "gpu_with_context": total - free,
    }
    report = {name: round(value / 1e9, 2) for name, value in gigabytes.items()}
    print(json.dumps({"cameras": len(policy.spec.cameras), "ready_s": round(ready, 1), "gigabytes": report}))


if __name__ == "__main__":
    main(*sys.argv[1:])
