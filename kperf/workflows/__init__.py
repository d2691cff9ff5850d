"""What changes the database or reads a source again: ingest, plans, verify, export, copy."""
