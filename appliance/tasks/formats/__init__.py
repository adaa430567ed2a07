"""The task formats. Each turns a row of a data set into a task."""
