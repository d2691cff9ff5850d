"""Passes that choose and extract the sample steps that the database stores."""
