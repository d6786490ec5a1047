"""What `watch` keeps in its `--out` folder: the event log, the SQLite store of incidents, and their evidence."""
