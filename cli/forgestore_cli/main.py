"""The root command, and the order in which its help lists the commands."""

from pathlib import Path

import click

from forgestore_cli.commands import (
    benches,
    build,
    checkouts,
    formats,
    gate,
    history,
    images,
    leaks,
    maintenance,
    pool,
    remotes,
    results,
    tasks,
)

SECTIONS: dict[str, list[click.Command]] = {
    "Pool": [
        pool.init_store,
        pool.add_tasks,
        pool.check_packages,
        pool.retire_tasks,
        pool.restore_tasks,
    ],
    "Benches": [
        benches.pin_bench,
        benches.list_benches,
        benches.unpin_bench,
        checkouts.checkout_ref,
        checkouts.verify_content,
    ],
    "Images": [
        images.image_group,
        build.build_images,
        leaks.seal_target,
        leaks.audit_tasks,
        gate.gate_tasks,
        gate.print_logs,
    ],
    "Queries": [
        tasks.list_tasks,
        tasks.show_task,
        tasks.print_file,
        history.show_log,
        history.show_diff,
        history.show_status,
    ],
    "Results": [
        results.runs_group,
        results.show_stats,
        results.compare_runs,
        benches.list_overlaps,
        results.write_report,
    ],
    "Other layouts": [formats.import_group, formats.export_group],
    "Sharing": [
        remotes.remote_group,
        remotes.push_store,
        remotes.pull_remote,
        remotes.clone_remote,
    ],
    "Maintenance": [
        maintenance.collect_garbage,
        maintenance.get_or_set_config,
        maintenance.print_completion_script,
    ],
}


class _SectionedGroup(click.Group):
    """A group whose help lists its commands in the sections of `SECTIONS`."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{command.name:10}", command.get_short_help_str(80)) for command in commands]
                )


@click.group(
    "forgestore",
    cls=_SectionedGroup,
    commands=[command for commands in SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.option(
    "--store",
    type=click.Path(file_okay=False, path_type=Path),
    envvar="FORGESTORE_STORE",
    metavar="DIR",
    help="The store's directory. The default is $FORGESTORE_STORE, or else the nearest "
    ".forgestore in or above the working directory.",
)
@click.version_option(package_name="forgestore")
def forgestore(store: Path | None) -> None:
    """Store pools of coding-agent tasks, pin benches, and check them out byte for byte."""
