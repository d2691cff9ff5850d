"""Runs a program so that it sees its own file writes, and the user's files stay as they were.

`session` is kperf's side. It starts `launcher`, which confines the program in one of two ways: `mounts` (copy-on-write
overlays in a mount namespace), or `landlock` with `tracer` and `mirror` where namespaces are not allowed.
"""
