"""Runs contestants in turn, and prints the medians of what they measure."""

import statistics
from collections import defaultdict
from contextlib import suppress

import psutil


async def compare(title, repeats, contestants, ratios=()):
    """`contestants` maps a name to a coroutine function that returns figures by name.

    Each of `ratios` is a figure, and the two contestants whose medians are divided.
    """
    runs = defaultdict(lambda: defaultdict(list))
    for _ in range(repeats):  # interleaved, so that a busy spell hits all alike
        for name, measure in contestants.items():
            for figure, value in (await measure()).items():
                runs[name][figure].append(value)
    print(f"\n{title}")
    for name, figures in runs.items():
        print(f"  {name:<22}" + "; ".join(_describe(*figure) for figure in figures.items()))
    for figure, one, other in ratios:
        ratio = statistics.median(runs[one][figure]) / statistics.median(runs[other][figure])
        print(f"  {figure}: {one} / {other} = {ratio:.2f}", flush=True)


def _describe(figure, values):
    median, least, most = (_number(v) for v in (statistics.median(values), min(values), max(values)))
    return f"{figure} {median}" + (f" ({least} to {most})" if least != most else "")


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def megabytes(*processes):
    """Resident memory. A page that several of them share counts once."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss if len(processes) > 1 else process.memory_info().rss
    return total / 1e6
