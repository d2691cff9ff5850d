"""Analyses of several runs: matching, verdicts, history and the CI gate."""
