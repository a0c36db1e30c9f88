"""Runs `predict` on many Banking77 rows: its memory, a kill and a rerun, and a cluster of two nodes.

DATA_DIR=/path/to/data scripts/loopback python benchmarks/predict.py [memory] [kill] [cluster]
"""

import argparse
import csv
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

BERT = "google/bert_uncased_L-2_H-128_A-2"
SAVE_CLASSIFIER = f"""
import sys, torch, transformers
torch.manual_seed(0)
model = transformers.AutoModelForSequenceClassification.from_pretrained("{BERT}", num_labels=77)
model.save_pretrained(sys.argv[1])
transformers.AutoTokenizer.from_pretrained("{BERT}").save_pretrained(sys.argv[1])
"""
FEW, MANY = 10_000, 100_000
PORT = 6391


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # It is saved in another process, whose memory the commands do not inherit.
        subprocess.run(
            [sys.executable, "-c", SAVE_CLASSIFIER, folder / "model"], check=True, capture_output=True
        )
        with Path(os.environ["DATA_DIR"], "banking77/train.csv").open(encoding="utf-8", newline="") as file:
            texts = [row["text"] for row in csv.DictReader(file)]
        for count in (FEW, MANY):
            with (folder / f"{count}.csv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([["text"], *([texts[at % len(texts)]] for at in range(count))])

    def start(self, count: int, output: str, address: str = "local") -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "orchestrator", "predict", "model", f"{count}.csv"]
        return subprocess.Popen([*command, "--output", output, "--ray-address", address], cwd=self.folder)

    def run(self, count: int, output: str, address: str = "local") -> str:
        _, status, usage = os.wait4(self.start(count, output, address).pid, 0)
        assert status == 0
        peak_mb, seconds = usage.ru_maxrss * 1024 / 10**6, usage.ru_utime + usage.ru_stime
        return f"{count:,} rows: peak RSS {peak_mb:.0f} MB, {seconds:.0f} CPU s"

    def compare(self, output: str) -> str:
        """Compares an output with that of an undisturbed run."""
        if not (self.folder / "few.jsonl").exists():
            self.run(FEW, "few.jsonl")
        pairs = list(zip(self.rows(output), self.rows("few.jsonl"), strict=True))
        is_whole = all((one["row"], one["text"]) == (other["row"], other["text"]) for one, other in pairs)
        same = sum(one["label"] == other["label"] for one, other in pairs)
        error = max(abs(one["score"] - other["score"]) for one, other in pairs)
        return (
            f"each row once, in order: {is_whole}; {same:,} of {len(pairs):,} labels the same; "
            f"scores within {error:.0e}"
        )

    def rows(self, output: str) -> list[dict[str, Any]]:
        with (self.folder / output).open(encoding="utf-8") as file:
            return [json.loads(line) for line in file]

    def memory(self) -> None:
        print("memory:", self.run(FEW, "few.jsonl"), flush=True)
        print("memory:", self.run(MANY, "many.jsonl"), flush=True)

    def kill(self) -> None:
        journal = self.folder / "killed.jsonl.partial"
        for size in (2 * 10**5, 7 * 10**5):
            process = self.start(FEW, "killed.jsonl")
            while not journal.exists() or journal.stat().st_size < size:
                assert process.poll() is None
                time.sleep(0.5)
            process.kill()
            process.wait()
        self.run(FEW, "killed.jsonl")
        print("killed twice:", self.compare("killed.jsonl"), flush=True)

    def cluster(self) -> None:
        address = f"127.0.0.1:{PORT}"
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        os.environ["RAY_TMPDIR"] = str(self.folder)  # Killed nodes leave their address behind.
        with ExitStack() as nodes:
            head = ["--head", f"--port={PORT}", "--include-dashboard=false", "--disable-usage-stats"]
            for options in (head, [f"--address={address}"]):
                self._start_node(options, nodes)
            self.run(FEW, "spread.jsonl", address)
        print("cluster:", self.compare("spread.jsonl"), flush=True)

    def _start_node(self, options: list[str], nodes: ExitStack) -> None:
        command = [Path(sys.executable).with_name("ray"), "start", "--block", "--node-ip-address=127.0.0.1"]
        command += ["--num-cpus=1", "--object-store-memory=100000000", "--dashboard-agent-listen-port=0"]
        command += ["--min-worker-port=0", "--max-worker-port=0", *options]
        node = subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=os.environ | {"PYTHONUNBUFFERED": "1"}
        )
        nodes.callback(kill_tree, node.pid)
        assert any("--block" in line for line in node.stdout or ())


def kill_tree(pid: int) -> None:
    parent = psutil.Process(pid)
    for process in [parent, *parent.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def main() -> None:
    parts = ("memory", "kill", "cluster")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    names = parser.parse_args().parts or parts
    if not set(names) <= set(parts) or "DATA_DIR" not in os.environ:
        parser.error(f"set DATA_DIR, and choose from {', '.join(parts)}")
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        for name in names:
            getattr(bench, name)()


if __name__ == "__main__":
    main()
