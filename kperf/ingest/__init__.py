"""One reader per format, from a file to plain records. `formats.read` picks the reader."""
