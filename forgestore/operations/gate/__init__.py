"""The two-arm gate: a task's tests must fail initially, and pass after its solution runs."""
