"""Readers of Nsight Systems' files. `nsys_reader` reads the SQLite export."""
