"""How often `compare` is wrong, for kernels whose durations scatter, drift and have outliers.

    tests/simulator/run -- python benchmarks/bench_compare.py [--trials 200]

Each trial is three separate calls of `bench`, one after the other: a kernel, the same again, and
one that is 5% slower. The disturbance goes in through the spin kernel's duration.
"""

import argparse
import random
import sys
import warnings
from collections import Counter
from pathlib import Path

import sampler
from sampler.workloads.launcher import launcher

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.bench import Disturbance

DURATION_NS = 800_000
SLOWDOWN = 1.05
MOST_FALSE_ALARMS, LEAST_CAUGHT = 0.02, 0.95


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, default=200, help="each takes some seconds")
    parser.add_argument("--drift", type=float, default=0.01, help="its standard deviation")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore", sampler.SamplerWarning)
    disturb = Disturbance(random.Random(options.seed), drift=options.drift)
    equal, slowed = Counter(), Counter()
    with launcher() as gpu:

        def measure(ns):
            options = {"cache": "warm", "metrics": [], "time_limit": "5s"}
            return sampler.bench(lambda: gpu.spin(round(ns * disturb())), **options)

        for trial in range(1, options.trials + 1):
            first, again, slower = (measure(DURATION_NS * each) for each in (1, 1, SLOWDOWN))
            equal[sampler.compare(first, again).verdict] += 1
            slowed[sampler.compare(again, slower).verdict] += 1
            if trial % 10 == 0 or trial == options.trials:
                print(f"{trial} trials: equal {dict(equal)}, 5% slower {dict(slowed)}", flush=True)

    false_alarms = (equal["faster"] + equal["slower"]) / options.trials
    caught = slowed["slower"] / options.trials
    print(f"On {first.conditions['gpu']}:")
    print(f"equal kernels called different  {false_alarms:.1%} (under {MOST_FALSE_ALARMS:.0%})")
    print(f"a 5% slowdown caught            {caught:.1%} (over {LEAST_CAUGHT:.0%})")
    return 0 if false_alarms < MOST_FALSE_ALARMS and caught > LEAST_CAUGHT else 1


if __name__ == "__main__":
    sys.exit(main())
