"""Build the benchmark's image archives from a real Debian system and real wheels."""

import compileall
import hashlib
import io
import json
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tests.benchmarks.sources import (
    EPOCH,
    PIP_TARGET_OPTIONS,
    build_tar,
    make_project_files,
    read_wheel,
    write_random_file,
)

PANDAS = ["pandas==2.2.3", "python-dateutil==2.9.0.post0", "pytz==2024.2", "six==1.16.0"]
SYMPY = ["sympy==1.13.3", "mpmath==1.3.0"]
REQUIREMENT_SETS = [
    ["numpy==2.1.3", *PANDAS],
    ["numpy==2.1.3", *SYMPY],
    ["numpy==2.1.2", "scipy==1.14.1"],
    ["numpy==2.1.2", *PANDAS, *SYMPY],
    ["numpy==2.1.3", "scipy==1.14.1", *PANDAS],
    ["numpy==2.0.2", *SYMPY],
]


def write_directory_layer(directory: Path, layer_path: Path) -> Path:
    """Write a layer with a directory's files, links, modes and times."""
    with tarfile.open(layer_path, "w", format=tarfile.GNU_FORMAT) as archive:
        for entry in sorted(directory.iterdir()):
            archive.add(entry, entry.name)
    return layer_path


def get_base_layer(wheel_directory: Path) -> Path:
    """Return a layer of Debian with Python. Building it on first use requires root."""
    layer_path = wheel_directory / "debian.tar"
    if not layer_path.exists():
        with tempfile.TemporaryDirectory(dir=wheel_directory) as temp_directory:
            root = Path(temp_directory, "root")
            options = ["--variant=minbase", "--include=python3", "bookworm"]
            subprocess.run(["debootstrap", *options, root], check=True)
            for cache in ("var/cache/apt", "var/lib/apt/lists"):
                shutil.rmtree(root / cache)
            write_directory_layer(root, Path(temp_directory, "layer")).rename(layer_path)
    return layer_path


def write_image(output_directory: Path, index: int, layers: Sequence[Path]) -> None:
    """Write an image archive of `layers` in the `docker save` format."""
    digests = []
    for layer in layers:
        with layer.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in digests]}
    config = json.dumps({"architecture": "amd64", "os": "linux", "rootfs": rootfs}).encode()
    name = f"{hashlib.sha256(config).hexdigest()}.json"
    paths = [f"{digest}/layer.tar" for digest in digests]
    manifest = [{"Config": name, "RepoTags": [f"image-{index:02d}:latest"], "Layers": paths}]
    output_directory.mkdir(parents=True, exist_ok=True)
    archive_path = output_directory / f"image-{index:02d}.tar"
    with tarfile.open(archive_path, "w", format=tarfile.GNU_FORMAT) as archive:
        for layer, path in zip(layers, paths, strict=True):
            archive.add(layer, path)
        for path, data in {name: config, "manifest.json": json.dumps(manifest).encode()}.items():
            member = tarfile.TarInfo(path)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def write_project_image(
    output_directory: Path,
    index: int,
    rng: random.Random,
    wheel_directory: Path,
    packages_layer: Path,
) -> None:
    """Write an image of a shared base, a layer of packages, and a repository of its own."""
    files = {
        f"workspace/{name}": data
        for name, data in make_project_files(rng, index, wheel_directory).items()
    }
    repository_layer = packages_layer.with_name("repository")
    repository_layer.write_bytes(build_tar(files, EPOCH + index * 3600))
    write_image(
        output_directory, index, [get_base_layer(wheel_directory), packages_layer, repository_layer]
    )


def write_wheel_image(
    output_directory: Path, index: int, rng: random.Random, wheel_directory: Path
) -> None:
    """Write an image whose packages are unpacked wheels."""
    site_packages = "usr/local/lib/python3.11/dist-packages"
    requirements = REQUIREMENT_SETS[index % len(REQUIREMENT_SETS)]
    files = {
        f"{site_packages}/{name}": data
        for requirement in requirements
        for name, data in read_wheel(requirement, wheel_directory).items()
    }
    with tempfile.TemporaryDirectory(dir=wheel_directory) as temp_directory:
        packages_layer = Path(temp_directory, "packages")
        packages_layer.write_bytes(build_tar(files, EPOCH + index * 3600))
        write_project_image(output_directory, index, rng, wheel_directory, packages_layer)


def write_pip_image(
    output_directory: Path, index: int, rng: random.Random, wheel_directory: Path
) -> None:
    """Write an image whose packages pip installed, with their bytecode."""
    requirements = REQUIREMENT_SETS[index % len(REQUIREMENT_SETS)]
    for requirement in requirements:
        read_wheel(requirement, wheel_directory)
    root = wheel_directory / "root"
    site_packages = root / "usr/local/lib/python3.11/site-packages"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--no-compile"]
    files = [next((wheel_directory / requirement).glob("*.whl")) for requirement in requirements]
    subprocess.run([*pip, *PIP_TARGET_OPTIONS, "--target", site_packages, *files], check=True)
    # Bytecode contains its source's path, which is the same in every build of a real image.
    compileall.compile_dir(site_packages, quiet=2, stripdir=root, prependdir="/")
    with tempfile.TemporaryDirectory(dir=wheel_directory) as temp_directory:
        packages_layer = write_directory_layer(root, Path(temp_directory, "packages"))
        write_project_image(output_directory, index, rng, wheel_directory, packages_layer)
    shutil.rmtree(root)


def write_large_image(
    output_directory: Path, index: int, rng: random.Random, wheel_directory: Path
) -> None:
    """Write an image with a 5 GB layer."""
    with tempfile.TemporaryDirectory(dir=wheel_directory) as temp_directory:
        root = Path(temp_directory, "root")
        root.mkdir()
        write_random_file(root / "data.bin", rng)
        layer = write_directory_layer(root, Path(temp_directory, "layer"))
        shutil.rmtree(root)
        write_image(output_directory, index, [get_base_layer(wheel_directory), layer])
