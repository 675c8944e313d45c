"""The seal modes, shared by the command line, task packages and the sealer."""

from typing import Literal, get_args

Mode = Literal["auto", "history", "squash", "remove", "off"]
SEAL_MODES: tuple[Mode, ...] = get_args(Mode)
get_mode_rank = ("off", "history", "squash", "remove").index
"""Return a mode's rank, which increases with strictness. `auto` must be resolved first."""


def validate_seal_mode(mode: Mode) -> Mode:
    if mode not in SEAL_MODES:
        # Imported lazily to keep `--help` fast.
        from forgestore.errors import UsageError, format_suggestion

        message = f"invalid seal mode {mode!r}{format_suggestion(str(mode), SEAL_MODES)}"
        raise UsageError(message, f"use one of {', '.join(SEAL_MODES)}")
    return mode
