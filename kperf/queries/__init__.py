"""Questions to the database, answered as DataFrames. Each function takes an open connection."""
