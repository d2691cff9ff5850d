"""Operations that change the database or re-read a source file, such as ingest, refresh, verify, export and copy."""
