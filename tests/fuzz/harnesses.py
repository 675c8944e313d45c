"""The registry of fuzz harnesses, by name."""

from tests.fuzz import content, git, tars, text

HARNESSES = content.HARNESSES | git.HARNESSES | tars.HARNESSES | text.HARNESSES
