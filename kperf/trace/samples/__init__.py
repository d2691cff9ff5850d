"""Passes that choose and cut the sample steps that the database keeps."""
