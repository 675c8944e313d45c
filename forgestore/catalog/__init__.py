"""The catalog: the tasks of each revision, and how revisions are created, queried and merged."""
