"""Read-only queries of the database. Most take an open connection and return a DataFrame."""
