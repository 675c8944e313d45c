"""Format text and percentages for the report."""

from forgestore.base.formatting import escape_controls, truncate_text

_MAX_TEXT_CHARS = 500


def sanitize_text(text: str) -> str:
    """Truncate user text, and escape characters that a browser would drop or that reorder text."""
    return escape_controls(truncate_text(text, _MAX_TEXT_CHARS))


def format_percent(fraction: float, digits: int = 0) -> str:
    """Format `fraction` as a percentage, without rounding to 0% or to 100%."""
    step = 10**-digits
    if 0 < fraction * 100 < step:
        return f"<{step}%"
    return f">{100 - step}%" if 100 - step < fraction * 100 < 100 else f"{fraction:.{digits}%}"
