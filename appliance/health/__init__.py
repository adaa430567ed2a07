"""Health checks: the pilot says whether a run can learn, and the rules say whether it still does."""
