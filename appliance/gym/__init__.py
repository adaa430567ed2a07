"""Making tasks from code that works."""
