"""Commits as arms. Each runs its own code or is refused, and whatever both take from the checkout is noted."""
