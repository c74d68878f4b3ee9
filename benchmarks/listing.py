"""`rankmesh ckpt ls` on a bucket of runs in a new MinIO server, beside plain s3fs fetching the same manifests.

Every time is that of a whole process, from its start. The peer is told the manifests' names and checks nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fsspec
import msgspec

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.checkpoint.saves import make_contents, save
from tests.minio import BUCKET, minio_server

PEER = "import s3fs, sys; print(len(s3fs.S3FileSystem().cat(sys.stdin.read().split())))"
TEMPLATE = "{{ messages }}" * 300  # a manifest holds the chat template, and real ones have about 4 KiB


def fill_bucket(runs: int, each: int) -> list[str]:
    """Real checkpoints of a tiny model. They are saved in memory and uploaded at once, which is quicker."""
    folders = []
    for run in range(runs):
        for step in range(1, each + 1):
            contents = make_contents(step, updates=0, extra={"metrics": {"loss": 1 / step}})
            base = msgspec.structs.replace(contents.base, chat_template=TEMPLATE)
            folders.append(f"{BUCKET}/team/run-{run:03d}/step-{step:06d}")
            save(f"memory://{folders[-1]}", msgspec.structs.replace(contents, base=base), ranks=1)
    memory = fsspec.filesystem("memory")
    fsspec.filesystem("s3").pipe({path[1:]: memory.cat(path) for path in memory.find(BUCKET)}, batch_size=32)
    return folders


def timed(arguments: list[str], given: str = "") -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], input=given, stdout=subprocess.PIPE, text=True, check=True)
    return time.perf_counter() - began, done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--checkpoints", type=int, default=50, help="in each run")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with minio_server() as variables, tempfile.TemporaryDirectory() as scratch:
        os.environ.update(variables, RANKMESH_SIGNING_KEY=f"ed25519-secret:{os.urandom(32).hex()}")
        folders = fill_bucket(options.runs, options.checkpoints)
        save(f"{scratch}/step-3")
        ckpt, rounds = ["-m", "rankmesh", "ckpt"], []
        for _ in range(options.repeats):
            listing, rows = timed([*ckpt, "ls", f"s3://{BUCKET}", "--json"])
            assert [(row["url"], row["status"]) for row in json.loads(rows)] == [(f"s3://{f}", "ok") for f in folders]
            peer, count = timed(["-c", PEER], " ".join(f"{folder}/manifest.json" for folder in folders))
            assert int(count) == len(folders)
            rounds.append((listing, peer, timed([*ckpt, "show", scratch])[0]))
    names = [f"`ckpt ls`, {len(folders):,} checkpoints", "s3fs, the manifests alone", "`ckpt show`, a local folder"]
    print("| command | best, s | worst, s |\n| --- | --- | --- |")
    for name, seconds in zip(names, zip(*rounds, strict=True), strict=True):
        print(f"| {name} | {min(seconds):.2f} | {max(seconds):.2f} |")


if __name__ == "__main__":
    main()
