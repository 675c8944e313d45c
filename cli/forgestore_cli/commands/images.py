"""The `image` commands."""

from collections.abc import Sequence
from pathlib import Path

import click

from forgestore.base.formatting import abbreviate_id, escape_controls, format_count, format_size
from forgestore.base.seal_mode import Mode
from forgestore_cli import options, tables
from forgestore_cli.app import App, command
from forgestore_cli.commands import leaks


@command("add")
@click.argument("sources", nargs=-1, required=True, type=options.SOURCE, metavar="SOURCE...")
@click.option("--platform", metavar="OS/ARCH", help="Store only this platform, instead of all.")
@options.seal
@options.note
def add_images(
    app: App, sources: Sequence[str], platform: str | None, seal: Mode, note: str | None
) -> None:
    """Seal images and store them, as one revision.

    A SOURCE is an archive from Docker, podman or skopeo, optionally compressed with gzip or zstd;
    the .part00 file of a split archive; an OCI layout directory; or docker:NAME for an image in the
    engine.
    """
    result = app.store.image_add(sources, platform=platform, seal=seal, note=note)
    app.print_notes(result.notes)
    lines = tables.format_table(
        result.images,
        {
            "IMAGE": lambda image: abbreviate_id(image.id),
            "PLATFORM": lambda image: image.platform,
            ">SIZE": lambda image: format_size(image.size),
            "TAGS": lambda image: ", ".join(image.tags) or None,
        },
    )
    seal_lines = (
        line
        for image in result.images
        for line in leaks.format_sealed_repositories(image.repositories)
    )
    app.print_result(
        result, [*seal_lines, *lines, f"Stored as of revision {abbreviate_id(result.revision)}"]
    )


@command("ls")
def list_images(app: App) -> None:
    """List the images, with the size of the content that is unique to each."""
    images = app.store.image_ls()
    lines = tables.format_table(
        images,
        {
            "IMAGE": lambda image: abbreviate_id(image.id),
            "PLATFORM": lambda image: image.platform,
            "SEAL": lambda image: None if image.seal == "off" else image.seal,
            ">LAYERS": lambda image: len(image.layers),
            ">SIZE": lambda image: format_size(image.size),
            ">UNIQUE": lambda image: None if image.unique is None else format_size(image.unique),
            ">TASKS": lambda image: image.tasks,
            "TAGS": lambda image: ", ".join(image.tags) or None,
        },
    )
    app.print_result(images, lines)


@command("save")
@click.argument("image", type=options.IMAGE)
@click.option(
    "-o",
    "--output",
    required=True,
    type=options.PATH,
    metavar="FILE",
    help="The archive to write.",
)
def save_image(app: App, image: str, output: Path) -> None:
    """Write a reproducible archive that Docker, podman and skopeo can read."""
    result = app.store.image_save(image, output)
    size_text = format_size(result.bytes)
    app.print_result(
        result, [f"Saved {result.name} to {escape_controls(output)} ({size_text}), verified"]
    )


@command("load")
@click.argument("images", nargs=-1, required=True, type=options.IMAGE, metavar="IMAGE...")
def load_images(app: App, images: Sequence[str]) -> None:
    """Load images into the engine, as localhost/forgestore:ID. No other tag changes."""
    results = app.store.image_load(images)
    lines = (
        f"Loaded {image.name}, sending {image.sent} of {format_count(image.layers, 'layer')}"
        for image in results
    )
    app.print_result(results, lines)


@command("push")
@click.argument("image", type=options.IMAGE)
@click.argument("reference", metavar="REF")
def push_image(app: App, image: str, reference: str) -> None:
    """Push an image to an OCI registry, skipping the layers that it already has.

    REF is [HOST[:PORT]/]PATH[:TAG], as for `docker push`: with no host, it means Docker Hub. The
    credentials are those of `docker login`. No engine is needed.
    """
    result = app.store.image_push(image, reference)
    layers_text = format_count(result.layers, "layer")
    sent_text = f"{result.sent} of {layers_text} ({format_size(result.bytes)})"
    app.print_result(result, [f"Pushed {result.tag}, sending {sent_text}", result.name])


image_group = click.Group(
    "image",
    [add_images, list_images, save_image, load_images, push_image],
    help="Store, list, save, load and push images.",
)
