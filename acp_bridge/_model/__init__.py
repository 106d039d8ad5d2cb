"""Values, errors, `Provider`, and `Snapshot` with its steps. Nothing here does I/O."""
