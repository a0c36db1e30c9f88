"""Disturbs sweeps and `retrain` with seeded faults, on the test suite's three-node cluster.

    scripts/loopback .venv/bin/python -m benchmarks.faults [--in-sweeps 85] [--in-retrain 20] [--seed 0]

It fails unless each sweep ends with the scores of an undisturbed one and with one MLflow run for each trial,
and each `retrain` with one new version and a champion that loads.
"""

import argparse
import contextlib
import random
import tempfile
from pathlib import Path

from benchmarks.faults.deployment import Deployment
from benchmarks.faults.retrain import disturb_retrain
from benchmarks.faults.sweeps import disturb_sweeps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--in-sweeps", type=int, default=85, help="the number of faults")
    parser.add_argument("--in-retrain", type=int, default=20, help="the number of faults")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="a new folder that keeps the files")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        root = options.folder or stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        deployment = Deployment(Path(root), stack)
        if options.in_sweeps:
            disturb_sweeps(deployment, random.Random(options.seed), options.in_sweeps)
        if options.in_retrain:
            disturb_retrain(deployment, random.Random(options.seed), options.in_retrain)
    print(f"{deployment.faults.total()} faults: {dict(deployment.faults)}")
    print(f"the longest stop after SIGHUP took {max(deployment.stop_seconds, default=0):.1f} s")
    print("\n".join(deployment.failures) or "every check has passed")
    raise SystemExit(bool(deployment.failures))


if __name__ == "__main__":
    main()
