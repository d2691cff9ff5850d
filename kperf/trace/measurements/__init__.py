"""Passes that fold launches into measurements, with their own time and counters."""
