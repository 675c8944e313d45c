"""Build the config and `info/` files of a sealed repository, preserving `git status` output."""

import re

from forgestore.fs.protocol import is_within, join_path, read_file
from forgestore.git import config
from forgestore.git.discovery import DOT_GIT
from forgestore.leaks.seal.reachability import RetainedState, SourceRepository

_SAFE_KEY = re.compile(
    r"core\.(abbrev|attributesfile|autocrlf|checkstat|eol|excludesfile|filemode|ignorecase"
    r"|logallrefupdates|precomposeunicode|quotepath|safecrlf|sharedrepository|symlinks|trustctime"
    r"|whitespace|ignorestat|protecthfs|protectntfs|checkroundtripencoding)"
    r"|(user|author|committer)\.(name|email)|commit\.gpgsign|i18n\.commitencoding"
    r"|status\.[a-z]+|diff\.(ignoresubmodules|renames)"
    r"|filter\..+\.(clean|smudge|process|required)|lfs\.repositoryformatversion"
    r"|fsck\.(?!skiplist)[a-z0-9]+"
)
_FILE_PATH_KEYS = {
    "core.excludesfile": "info/more-exclude",
    "core.attributesfile": "info/more-attr",
}
_SPARSE_KEYS = ("core.sparsecheckout", "core.sparsecheckoutcone", "index.sparse")
_USES_GIT_DIR = re.compile(r"\.git/|--(absolute-)?git-(common-)?dir|git-crypt").search
_SUBMODULE_KEY = re.compile(r"(submodule\..+\.)(?:url|active|ignore)")
_MIN_ABBREVIATION_LENGTH = 7


def build_config_files(
    source: SourceRepository, root: str, retained: RetainedState, *, is_squashed: bool
) -> dict[str, bytes]:
    """Return the contents of `config` and the `info/` files, by path in the new `.git`."""
    settings = {key: value for key, value in source.settings.items() if _SAFE_KEY.fullmatch(key)}
    for key, value in settings.items():
        if key.startswith("filter.") and _USES_GIT_DIR(value):
            raise ValueError(f"{key} needs files inside `.git`, which sealing would delete")
    settings |= _select_submodule_settings(source)
    settings |= {"core.bare": "false", "core.repositoryformatversion": "0"}
    paths = {
        name: f"{source.paths.common_directory}/{name}"
        for name in ("info/exclude", "info/attributes")
    }
    git_directories = (source.paths.common_directory, source.paths.git_directory)
    for key, name in _FILE_PATH_KEYS.items():
        if key not in settings:
            continue
        real_path = source.file_system.resolve_path(join_path(source.paths.path, settings[key]))
        if real_path and any(is_within(real_path, directory) for directory in git_directories):
            settings[key] = f"{DOT_GIT}/{name}"
            paths[name] = real_path
    if not is_squashed:
        if settings.get("core.abbrev", "auto").lower() == "auto":
            settings |= _preserve_abbreviation_length(source, retained)
        settings |= {key: source.settings[key] for key in _SPARSE_KEYS if key in source.settings}
        # Otherwise the patterns may be from another commit.
        if source.get_boolean_setting("core.sparsecheckout"):
            paths["info/sparse-checkout"] = f"{source.paths.git_directory}/info/sparse-checkout"
    if source.object_format.name != "sha1":
        settings["core.repositoryformatversion"] = "1"
        settings["extensions.objectformat"] = source.object_format.name
    if retained.is_partial:
        settings["remote.origin.promisor"] = "true"  # otherwise git reports corruption
    patterns = {name: _read_pattern_file(source, path, root) for name, path in paths.items()}
    pattern_files = {name: text for name, text in patterns.items() if text}
    return {"config": config.encode_git_config(settings)} | pattern_files


def _select_submodule_settings(source: SourceRepository) -> config.GitSettings:
    """Return the settings of the submodules in `.gitmodules`.

    Other submodules are omitted, because their names could reveal later commits.
    """
    prefixes = {
        key: match[1] for key in source.settings if (match := _SUBMODULE_KEY.fullmatch(key))
    }
    gitmodules = source.gitmodules if prefixes else {}
    return {
        key: source.settings[key]
        for key, prefix in prefixes.items()
        if f"{prefix}path" in gitmodules
    }


def _preserve_abbreviation_length(
    source: SourceRepository, retained: RetainedState
) -> config.GitSettings:
    """Return a `core.abbrev` setting if sealing would change the length of abbreviated ids.

    Git derives the length from the number of packed objects, and `git describe` prints it.
    """
    packed_count = sum(len(pack.index.ids) for pack in source.database.packs)
    old_length, new_length = (
        max((object_count.bit_length() + 1) // 2, _MIN_ABBREVIATION_LENGTH)
        for object_count in (packed_count, len(retained.locations))
    )
    return {} if old_length == new_length else {"core.abbrev": str(old_length)}


def _read_pattern_file(source: SourceRepository, path: str, root: str) -> bytes:
    """Return the file at `path` without comments. A symlink out of `root` is not followed."""
    real_path = source.file_system.resolve_path(path)
    if not real_path or not (real_path == path or is_within(real_path, root)):
        return b""
    data = read_file(source.file_system, real_path) or b""
    lines = data.removeprefix(b"\xef\xbb\xbf").split(b"\n")
    return b"".join([line + b"\n" for line in lines if line and not line.startswith(b"#")])
