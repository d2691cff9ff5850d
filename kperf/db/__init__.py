"""The database layer: the schema, connections, and the code that writes and loads runs."""
