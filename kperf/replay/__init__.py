"""Simulates sample steps with edits applied, across host threads, streams and ranks. It knows nothing of findings."""
