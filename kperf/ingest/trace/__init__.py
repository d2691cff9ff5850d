"""What the trace readers share: launches and ranges in, measurements out."""
