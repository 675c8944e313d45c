"""The rows of the benchmark, and the peers that each is compared with."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial

from tests.benchmarks.process import Step
from tests.benchmarks.steps import StepFactory


class Unit(Enum):
    """The unit of a row's measurements. Lower values are better in every unit."""

    SECONDS = "seconds"
    STORED_MB = "stored"
    PEAK_MB = "peak"


@dataclass(frozen=True)
class Row:
    """One line of the report. The key is `section.work`."""

    key: str
    title: str
    build_steps: Callable[[StepFactory], list[Step]]
    peers: tuple[str, ...] = ()
    unit: Unit = Unit.SECONDS

    @property
    def section(self) -> Section:
        """The report section that contains this row."""
        return SECTIONS[self.key.partition(".")[0]]


@dataclass(frozen=True)
class Section:
    """One table of the report."""

    title: str
    workload: str


SECTIONS = {
    "small": Section("Small files: 5,000 tasks, 55,000 files, 213 MB", "small"),
    "trees": Section("Trees: 40 tasks, each with a 27 MB `tree.tar`", "trees"),
    "images": Section("Images: 6 archives, 2,015 MB", "images"),
    "installs": Section("The same images, with their packages installed by pip", "installs"),
    "giant": Section("Peak memory of the largest process: a 5 GB image", "giant"),
    "memory": Section("Peak memory of the largest process: a task with a 5 GB file", "huge"),
    "commands": Section("Other commands, on the 5,000 tasks", "small"),
}

GIT_PEERS = ("git",)
SMALL_PEERS = ("git", "dvc", "restic")
SMALL_ADD_PEERS = (*SMALL_PEERS, "git-fast-import", "git-uncompressed")
TREE_PEERS = ("git-lfs", "dvc", "restic", "borg")
IMAGE_PEERS = ("restic", "borg", "skopeo")


def build_image_rows(section: str) -> list[Row]:
    """Return the add, save and stored-size rows for the image workload `section`."""
    return [
        Row(f"{section}.add", "add", StepFactory.add_pool, IMAGE_PEERS),
        Row(f"{section}.save", "save one", StepFactory.save_image, IMAGE_PEERS),
        Row(
            f"{section}.bytes",
            "bytes stored",
            StepFactory.add_pool,
            (*IMAGE_PEERS, "gzip"),
            Unit.STORED_MB,
        ),
    ]


ROWS = (
    Row("small.add", "add", StepFactory.add_pool, SMALL_ADD_PEERS),
    Row("small.checkout", "verified checkout", StepFactory.checkout_pool, SMALL_PEERS),
    Row(
        "small.bytes",
        "bytes stored",
        StepFactory.add_pool,
        (*SMALL_ADD_PEERS, "git-gc"),
        Unit.STORED_MB,
    ),
    Row("small.unchanged", "add with nothing changed", StepFactory.add_unchanged, SMALL_PEERS),
    Row("small.add-10", "add 10 more", StepFactory.add_new_tasks, GIT_PEERS),
    Row("small.checkout-100", "check out 100", StepFactory.checkout_sample, GIT_PEERS),
    Row("trees.add", "add", StepFactory.add_pool, TREE_PEERS),
    Row("trees.checkout", "verified checkout", StepFactory.checkout_pool, TREE_PEERS),
    Row("trees.bytes", "bytes stored", StepFactory.add_pool, TREE_PEERS, Unit.STORED_MB),
    *build_image_rows("images"),
    *build_image_rows("installs"),
    Row("giant.add", "`image add`", StepFactory.add_pool, (), Unit.PEAK_MB),
    Row("giant.save", "`image save`", StepFactory.save_image, (), Unit.PEAK_MB),
    Row("memory.add", "add", StepFactory.add_pool, ("restic",), Unit.PEAK_MB),
    Row("memory.checkout", "checkout", StepFactory.checkout_pool, ("restic",), Unit.PEAK_MB),
    Row("commands.help", "`--help`", StepFactory.print_help),
    Row("commands.ls", "`ls`", lambda factory: factory.run_command("ls")),
    Row("commands.pin", "`pin`", lambda factory: factory.run_command("pin", "whole")),
    Row("commands.gc", "`gc`, with nothing to drop", lambda factory: factory.run_command("gc")),
    Row("commands.verify", "`verify`, the store", lambda factory: factory.run_command("verify")),
    Row("commands.verify-dir", "`verify DIR`", StepFactory.verify_checkout),
    Row("commands.push", "`push` to a directory", StepFactory.push_store),
    Row("commands.clone", "`clone`", StepFactory.clone_store),
    Row("commands.from", "`checkout --from`", StepFactory.checkout_from),
    Row(
        "commands.from-100",
        "`checkout --from`, 100 tasks",
        partial(StepFactory.checkout_from, sample=True),
    ),
    Row("commands.api-add", "`Store.add`, with Python's start-up", StepFactory.add_through_api),
    Row(
        "commands.api-checkout",
        "`Store.checkout`, with Python's start-up",
        StepFactory.checkout_through_api,
    ),
)
