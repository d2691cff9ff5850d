"""The static site of `kperf publish`, and its one-file form, the report."""
