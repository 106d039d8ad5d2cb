"""Interleaved rounds, and medians of their ratios."""

import gc
import statistics
import time


async def rounds(count, **contenders):
    """Each contender's seconds in each round. The order rotates, after one round of warm-up."""
    seconds = {name: [] for name in contenders}
    names = list(contenders)
    for number in range(count + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            gc.collect()
            began = time.perf_counter()
            await contenders[name]()
            seconds[name].append(time.perf_counter() - began)
    return {name: each[1:] for name, each in seconds.items()}


def ratio(tops, bottoms):
    return statistics.median(top / bottom for top, bottom in zip(tops, bottoms, strict=True))


class Report:
    def __init__(self):
        self.missed = []

    def row(self, measure, value, unit, *, at_least=None, at_most=None, note=""):
        met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
        target = f">= {at_least:g}" if at_least else "" if at_most is None else f"<= {at_most:.3g}"
        self.missed += [] if met else [measure]
        verdict = "" if met else " MISSED"
        print(f"{measure:<46}{value:>8.2f} {unit:<12}{target + verdict:<16}{note}", flush=True)
