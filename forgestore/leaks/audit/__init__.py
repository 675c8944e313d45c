"""Extract a signature from a task's solution and search for it in all agent-readable data.

The audit verifies the sealer, so the two share only the parsers for git's file formats.
"""
