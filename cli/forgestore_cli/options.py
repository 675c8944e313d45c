"""Arguments and options that several commands share, and their shell completion."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import click

import forgestore
from forgestore.base.seal_mode import SEAL_MODES
from forgestore_cli.app import App

MODE = click.Choice(SEAL_MODES)
PATH = click.Path(path_type=Path, readable=False)
SOURCE = click.Path(readable=False)  # a string, because it may be `docker:NAME`


class _StoredNameType(click.types.StringParamType):
    """A parameter type that the shell completes with names from the store."""

    def __init__(self, name: str, list_names: Callable[[forgestore.Store], Iterable[str]]) -> None:
        self.name = name
        self._list_names = list_names

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[click.shell_completion.CompletionItem]:
        from click.shell_completion import CompletionItem

        try:
            names = self._list_names(App(ctx).store)
        except forgestore.ForgestoreError:
            return []
        return [
            CompletionItem(name)
            for name in names
            if name.startswith(incomplete) and name.isprintable()
        ]


BENCH = _StoredNameType("bench", lambda store: [bench.name for bench in store.benches()])
REF = _StoredNameType("ref", lambda store: ["main", *(bench.name for bench in store.benches())])
ID = _StoredNameType("id", lambda store: [task.task_id for task in store.ls()])
ANY_ID = _StoredNameType(
    "id", lambda store: [task.task_id for task in store.ls() + store.retired()]
)
IMAGE = _StoredNameType(
    "image", lambda store: [name for image in store.image_ls() for name in (image.id, *image.tags)]
)
RUN = _StoredNameType("run", lambda store: [str(run.value) for run in store.runs()])
REMOTE = _StoredNameType("remote", lambda store: store.remotes())

task_ids = click.argument("ids", nargs=-1, type=ID, metavar="[ID]...")
task_id = click.argument("task_id", type=ANY_ID, metavar="ID")
paths = click.argument("paths", nargs=-1, required=True, type=PATH, metavar="PATH...")
directory = click.argument("directory", type=PATH, metavar="DIR")
at_ref = click.option(
    "--at", type=REF, default="main", help="A bench or a revision, instead of main."
)
seal = click.option(
    "--seal", type=MODE, default="auto", help="How much history to keep in an image's .git."
)
allow_leaks = click.option(
    "--allow-leaks", is_flag=True, help="Accept leaking tasks, and record the override."
)
jobs = click.option(
    "-j",
    "--jobs",
    type=click.IntRange(min=1),
    metavar="N",
    help="The number of parallel jobs. The default is one per core.",
)
ray = click.option("--ray", metavar="ADDRESS", help="Run the work on this Ray cluster.")
remote = click.option(
    "--remote",
    type=REMOTE,
    help="With --ray: a remote that all nodes can reach. The store is pushed to it.",
)
trust = click.option(
    "--trust",
    type=PATH,
    metavar="FILE",
    help="Accept only history that these allowed signers signed. Your own store saves the list.",
)
note = click.option("-m", "--note", metavar="NOTE", help="A note for the revision log.")
where = click.option(
    "--where",
    multiple=True,
    metavar="E",
    help="A condition on a field, a label or metadata.*: key=value (also != < > <= >=) or "
    "key~glob. If repeated, all conditions must be true.",
)


def _parse_labels(
    context: click.Context, option: click.Parameter, assignments: Sequence[str]
) -> dict[str, str]:
    labels: dict[str, str] = {}
    for key, separator, value in (assignment.partition("=") for assignment in assignments):
        if not separator:
            raise click.BadParameter(f"{key!r} is not KEY=VALUE")
        if labels.setdefault(key, value) != value:
            raise click.BadParameter(f"{key!r} is given two values")
    return labels


_INGEST_OPTIONS = (
    note,
    click.option("--campaign", metavar="C", help="The campaign that made these tasks."),
    click.option("--pipeline", metavar="TAG", help="The version of the pipeline that made them."),
    click.option(
        "--label",
        "labels",
        multiple=True,
        metavar="K=V",
        callback=_parse_labels,
        help="A label for each task.",
    ),
    click.option("--prefix", default="", metavar="P", help="Prefix each task id with P."),
    seal,
    allow_leaks,
    click.option(
        "--skip-invalid", is_flag=True, help="Add the valid packages, and list the others."
    ),
)


def add_ingest_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add the options that `add` and the importers share to a command."""
    for option in reversed(_INGEST_OPTIONS):
        function = option(function)
    return function
