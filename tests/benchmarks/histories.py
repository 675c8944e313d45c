"""Store sealed images of one repository at many commits, and measure their stored size.

python -m tests.benchmarks.histories REPOSITORY... [--images 20] [--step 100]

Each image contains a clone with no working tree, whose HEAD is `step` commits before the next
image's HEAD.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from forgestore import Store
from tests.benchmarks.leaks import run_shell
from tests.benchmarks.process import MB
from tests.helpers.images import make_image


def measure_clone(directory, clone, image_count, commit_interval):
    store = Store.init(directory / f"{clone}-store")
    add_seconds = []
    for depth in range(commit_interval * (image_count - 1), -1, -commit_interval):
        run_shell(f"rm -rf x; cp -al {clone} x; git -C x update-ref HEAD HEAD~{depth}", directory)
        run_shell("tar -cf layer.tar x", directory)
        make_image(
            directory / "image.tar", [(directory / "layer.tar").read_bytes()], [f"at:{depth}"]
        )
        start_time = time.perf_counter()
        store.image_add(directory / "image.tar")
        add_seconds.append(time.perf_counter() - start_time)
    start_time = time.perf_counter()
    store.image_save("at:0", directory / f"{clone}.tar")
    save_seconds = time.perf_counter() - start_time
    assert store.verify().ok
    newest_bytes = (directory / f"{clone}.tar").stat().st_size
    stored_bytes = store.status().bytes_stored
    print(
        f"| {clone} | {newest_bytes / MB:.0f} MB | {stored_bytes / MB:.0f} MB "
        f"| {stored_bytes / newest_bytes:.1f}x "
        f"| {statistics.median(add_seconds):.2f} s | {save_seconds:.2f} s |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repositories", nargs="+", type=lambda path: Path(path).absolute())
    parser.add_argument("--images", type=int, default=20)
    parser.add_argument("--step", type=int, default=100)
    options = parser.parse_args()
    for source in options.repositories:
        with tempfile.TemporaryDirectory() as temp_directory:
            directory = Path(temp_directory)
            name = source.name
            run_shell(f"git clone -qn --no-local '{source}' {name}", directory)
            run_shell(
                f"cp -a {name} {name}-repacked; git -C {name}-repacked repack -adfq", directory
            )
            for clone in name, f"{name}-repacked":
                measure_clone(directory, clone, options.images, options.step)


if __name__ == "__main__":
    main()
