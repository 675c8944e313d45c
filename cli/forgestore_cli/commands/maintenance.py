"""The `gc`, `config` and `completion` commands."""

import click

from forgestore.base.formatting import escape_controls, format_count, format_size
from forgestore_cli.app import App, command


@command("gc")
@click.option("--dry-run", is_flag=True, help="Report what would be deleted, and delete nothing.")
@click.option(
    "--evict",
    is_flag=True,
    help="Also delete content that a remote has, after verifying that copy.",
)
def collect_garbage(app: App, dry_run: bool, evict: bool) -> None:
    """Delete content that no revision references, and compact the remaining packs."""
    result = app.store.gc(dry_run=dry_run, evict=evict)
    if result.spared:
        retained_text = format_count(
            result.spared, "task or layer remains", "tasks or layers remain"
        )
        app.print_note(f"{retained_text}, as no named remote has a valid copy")
    objects_text = format_count(result.dropped, "object")
    packs_text = format_count(result.rewritten, "pack")
    counts_text = f"{objects_text} dropped, {packs_text} rewritten"
    action = "Would free" if dry_run else "Freed"
    app.print_result(result, [f"{action} {format_size(result.freed)}: {counts_text}"])


@command("config")
@click.argument("key")
@click.argument("value", required=False)
def get_or_set_config(app: App, key: str, value: str | None) -> None:
    """Read or set user.name, user.email, signing.key or remotes.NAME.

    signing.key is the file of an OpenSSH Ed25519 key, which then signs every revision and bench.
    Its passphrase, if it has one, is read from $FORGESTORE_SIGNING_PASSPHRASE.
    """
    current_value = app.store.config(key, value)
    should_print = value is None and current_value is not None
    app.print_result(
        {"key": key, "value": current_value},
        [escape_controls(current_value)] if should_print else [],
    )


@command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def print_completion_script(app: App, shell: str) -> None:
    """Print the script that completes commands, benches and ids in a shell.

    For bash, put `eval "$(forgestore completion bash)"` in ~/.bashrc.
    """
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer is not None
    root = click.get_current_context().find_root().command
    script = completer(root, {}, "forgestore", "_FORGESTORE_COMPLETE").source()
    app.print_result({"shell": shell, "script": script}, [script])
