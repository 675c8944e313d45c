"""Run build, gate and audit jobs in local processes or on Ray."""
