"""Generate the command reference and the API reference from the source."""

import inspect
import re
from annotationlib import Format

import click
import msgspec

import forgestore
from forgestore_cli import main
from tests.helpers.common import PROJECT_ROOT

GENERATED_MARKER = "<!-- The rest is written by `make docs`. -->\n"


def render_cli_page():
    root = click.Context(
        main.forgestore,
        info_name="forgestore",
        terminal_width=96,
        help_option_names=["-h", "--help"],
    )
    sections = [
        "# Command reference\n",
        "The [guide](guide.md) has the exit statuses, and what a REF and a condition are.\n",
        GENERATED_MARKER,
        f"```text\n{main.forgestore.get_help(root)}\n```\n",
    ]
    for commands in main.SECTIONS.values():
        for command in commands:
            sections += _render_command_sections(command, root)
    return "\n".join(sections)


def _render_command_sections(command, parent):
    context = click.Context(command, parent, command.name)
    if isinstance(command, click.Group):
        return [
            section
            for subcommand in command.commands.values()
            for section in _render_command_sections(subcommand, context)
        ]
    title = context.command_path.removeprefix("forgestore ")
    return [f"## {title}\n\n```text\n{command.get_help(context)}\n```\n"]


def render_api_page():
    introduction = (PROJECT_ROOT / "docs/api.md").read_text().partition(GENERATED_MARKER)[0]
    public_objects = [getattr(forgestore, name) for name in forgestore.__all__]
    sections = [
        introduction + GENERATED_MARKER,
        "## Store\n",
        _render_callable("Store", forgestore.Store.__init__),
    ]
    sections += [
        *_render_methods(forgestore.Store),
        "## ImageView\n",
        *_render_methods(forgestore.ImageView),
    ]
    sections += ["## Functions\n"]
    sections += [
        _render_callable(member.__name__, member)
        for member in public_objects
        if inspect.isfunction(member)
    ]
    sections += ["## Results\n", "| Type | Fields | Notes |\n|---|---|---|"]
    for member in public_objects:
        if isinstance(member, type) and issubclass(member, msgspec.Struct):
            fields = ", ".join(f"`{name}`" for name in member.__struct_fields__)
            sections.append(
                f"| `{member.__name__}` | {fields} | {' '.join(member.__doc__.split())} |"
            )
    return "\n".join(sections) + "\n"


def _render_methods(cls):
    names = [name for base in cls.__mro__ for name in vars(base) if not name.startswith("_")]
    return [_render_callable(f"{cls.__name__}.{name}", getattr(cls, name)) for name in names]


def _render_callable(name, function):
    signature = str(inspect.signature(function, annotation_format=Format.STRING))
    signature = re.sub(r"(: |-> )'(.*?)'", r"\1\2", signature)
    signature = re.sub(r"self(, )?|<function | at 0x\w+>", "", signature)
    return f"**`{name}`**`{signature}`\n\n{inspect.getdoc(function)}\n"


PAGES = {"docs/cli.md": render_cli_page, "docs/api.md": render_api_page}

if __name__ == "__main__":
    for path, render in PAGES.items():
        (PROJECT_ROOT / path).write_text(render())
