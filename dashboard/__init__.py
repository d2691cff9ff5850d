"""The Dash app and the HTML report, whose pages and figures show the results of `kperf.queries`."""
