"""Tests for invariants that must hold when writes, processes, disks or remotes fail."""
