"""The `Store` methods for benches and checkouts."""

from pathlib import Path
from typing import TYPE_CHECKING

from forgestore.api.base import StoreBase, Strings, StrPath, to_id_list, to_string_list
from forgestore.catalog import refs
from forgestore.catalog.bench import Bench
from forgestore.storage.history.repository import RefSnapshot

if TYPE_CHECKING:
    from forgestore.operations.checkout.run import CheckedOut
    from forgestore.operations.query.overlap.match import Shared


class BenchMethods(StoreBase):
    def pin(
        self,
        name: str,
        ids: Strings | None = None,
        *,
        at: str = "main",
        where: Strings = (),
        ids_from: StrPath | None = None,
        exclude: Strings = (),
        ignore: Strings = (),
        sample: int | None = None,
        seed: int | str = 0,
        require: Strings = (),
        allow_leaks: bool = False,
        allow_failed: bool = False,
    ) -> Bench:
        """Pin a bench of the tasks that match `ids` and `where`, or a `sample` of them.

        By default all tasks are selected. Tasks without a verdict are audited first. `require` may
        contain `frozen`, `clean` and `gated`. Tasks that overlap a REF in `exclude` are omitted,
        and counted as `excluded`. `ignore` is passed to `overlap`.
        """
        from forgestore.operations.pin import selection
        from forgestore.operations.pin.create import read_task_ids
        from forgestore.operations.pin.requirements import PinRequirements

        requirements = PinRequirements(to_string_list(require), allow_leaks, allow_failed)
        with self._open_workspace(will_commit=True) as workspace:
            task_ids = to_id_list(ids) + (read_task_ids(ids_from) if ids_from is not None else [])
            criteria = selection.PinSelection(
                at,
                task_ids,
                to_string_list(where),
                to_string_list(exclude),
                to_string_list(ignore),
                sample,
                seed,
            )
            return selection.pin_bench(workspace, name, criteria, requirements)

    def benches(self) -> list[Bench]:
        """Return the benches, sorted by name."""
        with self._open_workspace() as workspace:
            selections = refs.list_benches(workspace.catalog, workspace.history.read_refs())
            return [selection.bench for selection in selections if selection.bench]

    def unpin(self, name: str) -> Bench:
        """Remove a bench that was never pushed."""
        from forgestore.operations.pin.create import delete_bench

        with self._open_workspace() as workspace:
            return delete_bench(workspace.history, name)

    def checkout(
        self,
        ref: str,
        folder: StrPath,
        *,
        tasks: Strings | None = None,
        remote: StrPath | None = None,
        load: bool = False,
        trust: StrPath | None = None,
    ) -> CheckedOut:
        """Write a REF's tasks to the directory `folder`, and verify them.

        With `remote`, `ref` is resolved on that remote.
        """
        from forgestore.operations.checkout.run import checkout_tasks
        from forgestore.operations.trust import verify_trust

        with self._open_workspace(trust) as workspace:
            ref_snapshot = workspace.history.read_refs()
            if remote is not None:
                from forgestore.operations.sync import pull, remotes

                source = remotes.resolve_remote(workspace, remote)
                workspace = workspace.with_remote(source)
                ref_snapshot = pull.update_remote_refs(workspace, source)
            else:  # local revisions need signatures only if the caller passes `trust`
                verify_trust(workspace, RefSnapshot() if trust is None else ref_snapshot)
            selection = refs.resolve_ref(workspace.catalog, ref_snapshot, ref)
            return checkout_tasks(workspace, selection, Path(folder), to_id_list(tasks), load=load)

    def overlap(self, one: str, other: str, *, ignore: Strings = ()) -> list[Shared]:
        """Return the tasks of the REF `one` that overlap with a task of the REF `other`.

        Tasks overlap if they share an `id`, `digest`, `solution`, `patch` or `commit`. `ignore`
        lists the kinds of overlap to skip.
        """
        from forgestore.operations.query.overlap.match import find_overlap

        with self._open_workspace() as workspace:
            first_tasks = workspace.resolve_ref(one).list_tasks()
            second_tasks = workspace.resolve_ref(other).list_tasks()
            return find_overlap(workspace, first_tasks, second_tasks, to_string_list(ignore))
