"""What one heavy input costs everybody else."""

import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.support.heavy import CASES, outcome_of
from tests.support.server import Server

FIXED_SIZE = (
    "secrets_at_the_limit",
    "large_attachment",
    "huge_prompt",
    "prompt_at_the_limit",
    "prompt_past_the_limit",
)
SCALES = {"large_folder": (10, 100)} | dict.fromkeys(FIXED_SIZE, (1,))


def measure(prepare, scale):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.callback((server := Server()).discard)
        bystander, process = server.start().session(), psutil.Process(server.process.pid)
        bystander.ask("SAY ready")
        size, send = prepare(server, Path(folder), scale)
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
        before, cpu, done, slowest = (
            process.memory_info().rss,
            sum(process.cpu_times()[:2]),
            threading.Event(),
            [0],
        )

        def stand_by():
            while not done.wait(0.005):
                began = time.monotonic()
                bystander.get()
                slowest.append(time.monotonic() - began)

        (thread := threading.Thread(target=stand_by)).start()
        try:
            outcome = outcome_of(send)
        finally:
            done.set()
            thread.join()
        peak = int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
        return (
            f"stall {max(slowest) * 1e3:4.0f} ms; "
            f"+{(peak - before) / 1e6:3.0f} MB of {5 * size / 1e6 + 50:3.0f}; "
            f"CPU {sum(process.cpu_times()[:2]) - cpu:4.1f} s; {outcome}"
        )


async def heavy(_):
    print("\nHeavy input: a bystander's slowest call, and the server's growth against its allowance")
    for name, (prepare, _) in CASES.items():
        for scale in SCALES.get(name, (1, 10)):
            print(f"  {name:<28}{scale:>3}x  {measure(prepare, scale)}", flush=True)
