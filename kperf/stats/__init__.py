"""Statistics on runs: paired cells, verdicts on a difference, and change points."""
