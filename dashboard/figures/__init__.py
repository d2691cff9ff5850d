"""Plotly figures as plain data, for the pages and the report."""
