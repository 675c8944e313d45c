"""Time seals and audits against git, Docker and grep, on real repositories.

    python -m tests.benchmarks.leaks --root DEBIAN.tar --image 400MB.tar REPOSITORY...

The row for an image needs an engine at FORGESTORE_TEST_DOCKER_HOST, and empties it.
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.accuracy import sample_fixes
from tests.benchmarks.process import MB, Step, run_steps
from tests.helpers.container_tools import make_git_layer
from tests.helpers.images import make_image

RUN_COUNT = 5
TASK_COUNT = 50
GIT_CLEANUP_SCRIPT = (
    "git remote remove origin; git tag --no-merged | xargs -r git tag -d; "
    "git reflog expire --expire=now --all; git gc -q --prune=now"
)
UNPACK_AND_GREP = """
mkdir -p u/root; tar -xf {} -C u
for layer in $(grep -o '[0-9a-f]*/layer.tar' u/manifest.json); do tar -xf u/$layer -C u/root; done
grep -rlFf lines u/root || true
"""


def run_shell(script, directory):
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env["DOCKER_HOST"] = os.environ.get("FORGESTORE_TEST_DOCKER_HOST", "unix:///absent")
    return run_steps([Step(["sh", "-ec", script], directory, env)])


def time_scripts(directory, setup_script, *scripts):
    """Return each script's median duration and peak memory.

    The scripts run in alternation, after a warm-up.
    """
    rounds = [
        [
            run_shell(f"{setup_script}; sync", directory) and run_shell(script, directory)
            for script in scripts
        ]
        for _ in range(RUN_COUNT + 1)
    ]
    return [
        (
            statistics.median(usage.seconds for usage in usages),
            max(usage.peak_mb for usage in usages),
        )
        for usages in zip(*rounds[1:], strict=True)
    ]


def measure_repository_seals(directory, sources):
    print("| Repository | forgestore | git | Time | Pack | Memory |\n|---|--:|--:|--:|--:|--:|")
    for source in sources:
        name = source.name
        run_shell(f"git clone -q --no-local '{source}' {name}", directory)
        count_command = "git rev-list --first-parent --count HEAD"
        commit_count = int(run_shell(count_command, directory / name).output)
        run_shell(f"git -C {name} reset -q --hard HEAD~{commit_count // 8}", directory)
        run_shell(f"cp -a {name} {name}-repacked; git -C {name}-repacked repack -adfq", directory)
        for clone in name, f"{name}-repacked":
            pack_objects = "echo HEAD | git -C x pack-objects -q --revs --delta-base-offset ../p"
            seal_command = "exec forgestore seal x --in-place"
            git_usage, seal_usage = time_scripts(
                directory, f"rm -rf x p-*; cp -al {clone} x", pack_objects, seal_command
            )
            pack_bytes = next(directory.glob("x/.git/objects/pack/*.pack")).stat().st_size
            run_shell(f"rm -rf x; cp -al {clone} x; {pack_objects}", directory)
            pack_size_ratio = pack_bytes / next(directory.glob("p-*.pack")).stat().st_size
            print(
                f"| {clone} | {seal_usage[0]:.2f} s | {git_usage[0]:.2f} s "
                f"| {seal_usage[0] / git_usage[0]:.2f}x "
                f"| {pack_size_ratio:.2f}x "
                f"| {seal_usage[1]:.0f} MB, {seal_usage[1] / git_usage[1]:.1f}x |"
            )


def print_row(title, own_usage, peer_usage):
    print(
        f"| {title} | {own_usage[0]:.2f} s | {peer_usage[0]:.2f} s "
        f"| {peer_usage[0] / own_usage[0]:.1f}x |"
    )


def measure_image_seal(directory, root, name):
    run_shell(f"tar -cf repository.tar --xform=s,^{name},workspace,S {name}", directory)
    layers = [root.read_bytes(), make_git_layer(), (directory / "repository.tar").read_bytes()]
    make_image(directory / "git.tar", layers, ["leaky:1"], WorkingDir="/workspace")
    docker_script = f"""
    docker load -qi git.tar
    docker run --name sealing --pull=never --network=none leaky:1 sh -ec '{GIT_CLEANUP_SCRIPT}'
    docker export sealing | docker import - sealed:1; docker save -o out.tar sealed:1
    """
    reset_script = "rm -f out.tar; docker container prune -f; docker image prune -af"
    docker_usage, seal_usage = time_scripts(
        directory, reset_script, docker_script, "forgestore seal git.tar -o out.tar"
    )
    print_row(
        f"seal an image of {(directory / 'git.tar').stat().st_size / MB:.0f} MB",
        seal_usage,
        docker_usage,
    )


def measure_audits(directory, large_image, source):
    packages = [
        fix.write_package(directory / "tasks") for fix in sample_fixes(source, TASK_COUNT, 0)
    ]
    patch_lines = {
        package: (package / "solution/gold.patch").read_bytes().splitlines() for package in packages
    }
    added_lines = {
        package: [line[1:].strip() for line in patch_lines[package] if line[:1] == b"+"]
        for package in packages
    }
    lines = {
        package: [line for line in added_lines[package] if len(line) >= 20] for package in packages
    }
    typical_package = sorted(packages, key=lambda package: len(lines[package]))[TASK_COUNT * 2 // 3]
    (directory / "lines").write_bytes(b"\n".join(lines[typical_package]) + b"\n")
    run_shell(f"forgestore init; forgestore add tasks --image '{large_image}'", directory)
    grep_usage, target_usage, single_usage, batch_usage = time_scripts(
        directory,
        "rm -rf u",
        UNPACK_AND_GREP.format(large_image),
        f"forgestore audit --target '{large_image}' --task {typical_package}",
        f"forgestore audit {typical_package.name}",
        "forgestore audit",
    )
    print_row(
        f"audit one task, on an archive of {large_image.stat().st_size / MB:.0f} MB",
        target_usage,
        grep_usage,
    )
    print_row("the same from the store", single_usage, grep_usage)
    print(
        f"| {TASK_COUNT} tasks on that image | {batch_usage[0]:.2f} s, "
        f"{batch_usage[0] / single_usage[0]:.1f}x one | | |"
    )
    sealed_command = f"forgestore audit --target out.tar --task {typical_package}"
    grep_usage, sealed_usage = time_scripts(
        directory, "rm -rf u", UNPACK_AND_GREP.format("git.tar"), sealed_command
    )
    print_row(
        "audit one task on the sealed image, with all of its history", sealed_usage, grep_usage
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repositories", nargs="+", type=lambda path: Path(path).absolute())
    parser.add_argument("--root", required=True, type=Path, help="a layer with a shell, as a tar")
    parser.add_argument("--image", required=True, type=Path, help="an archive of about 400 MB")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        measure_repository_seals(directory, options.repositories)
        print("\n| Work | forgestore | Peer | Ratio |\n|---|--:|--:|--:|")
        measure_image_seal(directory, options.root, options.repositories[0].name)
        measure_audits(directory, options.image.resolve(), options.repositories[-1])


if __name__ == "__main__":
    main()
