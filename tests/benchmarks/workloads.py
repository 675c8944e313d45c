"""Build the benchmark's pools from real wheels. A given seed always produces the same bytes."""

import argparse
import difflib
import hashlib
import json
import random
from pathlib import Path

from tests.benchmarks.image_workloads import write_large_image, write_pip_image, write_wheel_image
from tests.benchmarks.sources import (
    EPOCH,
    FileContents,
    build_tar,
    make_project_files,
    read_corpus,
    sample_lines,
    write_random_file,
)


def make_task_files(rng: random.Random, name: str, lines: list[str]) -> FileContents:
    """Return one Harbor package, without its checksums."""
    old_text = sample_lines(rng, lines, 40)
    added_text = sample_lines(rng, lines, 20)
    new_text = old_text[: len(old_text) // 3] + added_text + old_text[len(old_text) // 2 :]
    patch = difflib.unified_diff(
        old_text.splitlines(True), new_text.splitlines(True), "a/m.py", "b/m.py"
    )
    steps = [
        {
            "step_id": step,
            "message": sample_lines(rng, lines, 4),
            "observation": sample_lines(rng, lines, 20),
        }
        for step in range(1, rng.randint(12, 30))
    ]
    tests = {f"tests/test_{i}.py": sample_lines(rng, lines, 100) for i in range(rng.randint(2, 4))}
    text_files = {
        "task.toml": f'version = "1.0"\n\n[metadata]\nname = "{name}"\n'
        f'base_commit = "{rng.randbytes(20).hex()}"\n\n[verifier]\ntimeout_sec = 900.0\n\n'
        "[agent]\ntimeout_sec = 1800.0\n\n[environment]\ncpus = 2\n",
        "instruction.md": f"# {name}\n\n{sample_lines(rng, lines, 40)}",
        "environment/Dockerfile": f"FROM bench/env:{rng.randrange(50)}\nWORKDIR /workspace\n",
        "tests/test.sh": f"#!/bin/sh\n# {name}\ncd / && python3 -m pytest {' '.join(tests)}\n"
        "echo $(($? == 0)) > /logs/verifier/reward.txt\n",
        "solution/solve.sh": "#!/bin/sh\ncd /workspace && git apply /solution/gold.patch\n",
        "solution/gold.patch": "".join(patch),
        "runs/trajectory.json": json.dumps({"session_id": name, "steps": steps}, indent=1),
    }
    return {path: body.encode() for path, body in (text_files | tests).items()}


def write_task(directory: Path, files: FileContents) -> None:
    """Write a package and its SHA256SUMS."""
    checksums = "".join(
        f"{hashlib.sha256(files[path]).hexdigest()}  {path}\n" for path in sorted(files)
    )
    for path, data in (files | {"SHA256SUMS": checksums.encode()}).items():
        target = directory / path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data)
        target.chmod(0o755 if path.endswith(".sh") else 0o644)


def write_small_task(
    output_directory: Path, index: int, rng: random.Random, wheel_directory: Path
) -> None:
    """Write a task made of small text files."""
    name = f"task-{index:05d}"
    write_task(output_directory / name, make_task_files(rng, name, read_corpus(wheel_directory)))


def write_tree_task(
    output_directory: Path, index: int, rng: random.Random, wheel_directory: Path
) -> None:
    """Write a mined task, which contains its initial source tree as a tar."""
    name = f"mined-{index:05d}"
    tree = build_tar(make_project_files(rng, index, wheel_directory), EPOCH + index * 3600)
    files = make_task_files(rng, name, read_corpus(wheel_directory))
    write_task(output_directory / name, files | {"environment/tree.tar": tree})


def write_large_task(
    output_directory: Path, index: int, rng: random.Random, wheel_directory: Path
) -> None:
    """Write a task that contains one 5 GB file."""
    name = f"huge-{index:05d}"
    path = "environment/data.bin"
    write_task(output_directory / name, make_task_files(rng, name, read_corpus(wheel_directory)))
    with (output_directory / name / "SHA256SUMS").open("a") as checksums:
        checksums.write(f"{write_random_file(output_directory / name / path, rng)}  {path}\n")


WRITERS = {
    "small": write_small_task,
    "trees": write_tree_task,
    "huge": write_large_task,
    "images": write_wheel_image,
    "installs": write_pip_image,
    "giant": write_large_image,
}
TASK_COUNTS = {"small": 5000, "trees": 40, "huge": 1, "images": 6, "installs": 6, "giant": 1}


def main() -> None:
    """Build the workload named on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WRITERS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tasks", type=int, help="how many (default: the benchmark's size)")
    parser.add_argument("--start", type=int, default=0, help="index of the first task")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--wheels", type=Path, default=Path("build/wheels"), help="download cache")
    args = parser.parse_args()
    for index in range(args.start, args.start + (args.tasks or TASK_COUNTS[args.workload])):
        rng = random.Random(f"{args.seed}/{args.workload}/{index}")
        WRITERS[args.workload](args.out, index, rng, args.wheels)


if __name__ == "__main__":
    main()
