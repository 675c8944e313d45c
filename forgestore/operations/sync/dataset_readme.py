"""Update the generated section of a dataset's README, and preserve all other text."""

import io
import re

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from forgestore.errors import ForgestoreError
from forgestore.remote.backends.huggingface.backend import MANIFEST_FILENAME, README_FILENAME

BEGIN_MARKER = "<!-- forgestore:begin (each push rewrites this part; write above or below it) -->"
END_MARKER = "<!-- forgestore:end -->"

_CONFIG_NAME = "forgestore"
_MARKER_PATTERN = re.compile(r"^<!-- forgestore:(begin|end)\b[^\n>]*-->(?=[ \t\r]*$)", re.MULTILINE)
_FRONT_MATTER_PATTERN = re.compile(
    r"\s*---\r?\n(.*?)^---[ \t]*(?:\r?\n|\Z)", re.DOTALL | re.MULTILINE
)


def update_readme(title: str, section: str, old_readme: bytes) -> bytes:
    """Return `old_readme` with its generated section replaced. `section` must contain no marker."""
    try:
        text = old_readme.decode("utf-8-sig")
        front_match = _FRONT_MATTER_PATTERN.match(text)
        front_matter = _add_manifest_config(front_match[1] if front_match else "")
    except (ValueError, YAMLError, RecursionError) as error:
        reason = "is not UTF-8" if isinstance(error, UnicodeError) else "has invalid front matter"
        hint = "fix it on the Hub, and push again; `configs` must be a list"
        raise ForgestoreError(f"the dataset's {README_FILENAME} {reason}", hint) from None
    newline = "\r\n" if "\r\n" in text else "\n"
    body = text[front_match.end() :] if front_match else text
    if not body.strip():
        body = f"# {title}{newline}"
    prefix, suffix = _split_at_section(body, newline)
    marked_section = f"{BEGIN_MARKER}\n\n{section}\n\n{END_MARKER}".replace("\n", newline)
    header = re.sub(r"\r?\n", newline, f"---\n{front_matter}---\n")
    return f"{header}{prefix}{marked_section}{suffix}".encode()


def _split_at_section(body: str, newline: str) -> tuple[str, str]:
    """Return the text before and after the generated section.

    An unpaired marker is ordinary text.
    """
    begin_marker = None
    for marker in _MARKER_PATTERN.finditer(body):
        if marker[1] == "begin":
            begin_marker = marker
        elif begin_marker:
            return body[: begin_marker.start()], body[marker.end() :]
    return body + newline * (1 if body.endswith("\n") else 2), newline


def _add_manifest_config(front_matter: str) -> str:
    """Return `front_matter` with a config for the manifest, or unchanged if it already has one."""
    yaml = YAML()
    output = io.StringIO()
    yaml.preserve_quotes = True
    yaml.width = 1 << 20
    document = yaml.load(front_matter)
    if document is None:  # it may still contain comments
        output.write(front_matter)
        document = {}
    if not isinstance(document, dict) or not isinstance(document.get("configs") or [], list):
        raise ValueError("the front matter must be a mapping, and its `configs` a list")
    configs = document["configs"] = document.get("configs") or []
    if any(map(_is_manifest_config, configs)):
        return front_matter
    data_files = [{"split": "train", "path": MANIFEST_FILENAME}]
    configs.append(
        {"config_name": _CONFIG_NAME if configs else "default", "data_files": data_files}
    )
    yaml.dump(document, output)
    return output.getvalue()


def _is_manifest_config(config: object) -> bool:
    if not isinstance(config, dict):
        return False
    data_files = config.get("data_files")
    entries = data_files if isinstance(data_files, list) else [data_files]
    paths = [entry.get("path") if isinstance(entry, dict) else entry for entry in entries]
    return (
        config.get("config_name") == _CONFIG_NAME
        or MANIFEST_FILENAME in paths
        or [MANIFEST_FILENAME] in paths
    )
