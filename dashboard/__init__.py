"""The Dash app and the report: pages and figures over `kperf.queries`."""
