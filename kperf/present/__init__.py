"""Results in words and tables, shared by the terminal, the dashboard and reports."""
