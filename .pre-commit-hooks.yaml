- id: forgestore-check
  name: forgestore check
  description: Validate the task packages that a commit touches. Needs forgestore on the PATH.
  entry: hooks/pre-commit
  language: script
  always_run: true # pre-commit passes no file names for a commit that only deletes files
  require_serial: true
  stages: [pre-commit, pre-merge-commit, manual]
  minimum_pre_commit_version: "3.2.0"
