"""Analyses several ranks together: which runs form one job, which collectives match, and who waits for whom."""
