"""Render the report's template with its style sheet, script and data inlined."""

from base64 import b64encode
from importlib.resources import files
from pathlib import Path

import jinja2
import msgspec
from markupsafe import Markup

from forgestore.base.digest import sha256
from forgestore.base.encoding import to_json
from forgestore.base.formatting import format_count, format_time
from forgestore.fs import atomic
from forgestore.image.compression import resolve_output_path
from forgestore.operations.report import data, plots, tables
from forgestore.operations.report.formatting import format_percent, sanitize_text
from forgestore.operations.workspace import Workspace


class Reported(msgspec.Struct, frozen=True):
    """A report that was written to `path`.

    `bytes` is its size, and `tasks` counts the tasks of the REF, whose revision is `revision`.
    """

    path: str
    bytes: int
    tasks: int
    revision: str | None


def write_report(workspace: Workspace, ref: str, file: Path) -> Reported:
    """Write the report for `ref` to `file` atomically."""
    output_path = resolve_output_path(file)
    report_data = data.collect_report_data(workspace, ref)
    page = render_report(report_data).encode()
    with atomic.stage_output_file(output_path, [page]) as temp_path:
        atomic.fsync_path(temp_path)
    revision = report_data.log[0].revision if report_data.log else None
    return Reported(str(output_path), len(page), len(report_data.tasks), revision)


def render_report(report_data: data.ReportData) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "sanitize_text": sanitize_text,
        "format_number": "{:,}".format,
        "format_count": format_count,
        "format_percent": format_percent,
        "format_time": format_time,
        "to_script_json": _to_script_json,
        "to_csp_hash": _to_csp_hash,
    }
    environment.globals |= {"plots": plots, "tables": tables}
    return environment.get_template("page.html").render(
        msgspec.structs.asdict(report_data),
        style=Markup(_read_asset("page.css")),
        script=Markup(_read_asset("tables.js")),
    )


def _read_asset(name: str) -> str:
    return (files("forgestore.operations.report") / "assets" / name).read_text(encoding="utf-8")


def _to_script_json(value: object) -> Markup:
    """Encode `value` as JSON for a script element, escaping `<` so it cannot end the element."""
    return Markup(to_json(value).decode().replace("<", "\\u003c"))


def _to_csp_hash(source: str) -> Markup:
    """Return the Content Security Policy hash that allows only the inline element `source`."""
    return Markup(f"'sha256-{b64encode(sha256(source.encode())).decode()}'")
