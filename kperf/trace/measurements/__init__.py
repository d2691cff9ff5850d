"""Passes that aggregate launches into measurements, with their own time and counters."""
