"""One pass for each source of ops. Each assigns sites and calls to the launches that have none yet."""
