"""Runs the named benchmarks, or all that need no real CLI. Use `.ci/bench`, which sets it up."""

import importlib.util
import sys

import anyio

from tests.benchmarks import gateway, history, hosts, real, scale, speed, submitted
from tests.benchmarks.measure import Report

LOCAL = [speed.speed, speed.imports, scale.memory, scale.store, scale.slots, gateway.gateway]
LOCAL += [submitted.logged, submitted.readers, speed.new_sessions]
GROUPS = {each.__name__: [each] for each in LOCAL} | {
    "real": [real.first_token, real.spares, real.burst]
}
GROUPS["speed"] += [speed.new_sessions]
GROUPS["history"] = [history.checkpoint, history.long_history]
GROUPS["spares"] = [real.spares]
GROUPS["sandbox"] = [real.sandbox]
GROUPS["hosts"] = [hosts.turn, hosts.long_conversation, hosts.live_memory]
GROUPS["hosts"] += [hosts.idle, hosts.three_hosts, hosts.large]

if importlib.util.find_spec("opentelemetry"):
    sys.exit("opentelemetry slows the SDK, which would flatter us. Use .ci/bench.")
if not GROUPS.keys() >= set(sys.argv[1:]):
    sys.exit(f"The benchmarks are: {', '.join(GROUPS)}.")
sys.stdout.reconfigure(line_buffering=True)
report = Report()
for benchmark in [each for name in sys.argv[1:] for each in GROUPS[name]] or LOCAL:
    anyio.run(benchmark, report)
sys.exit(f"Missed: {'; '.join(report.missed)}" if report.missed else 0)
