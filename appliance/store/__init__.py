"""A run's folder and its SQLite store. All SQL is in this package.

`schema` has the tables. The supervisor holds the only `writer.Writer`, and anything may open a `reader.Reader`. Both
answer the queries in `queries`, with the dataclasses in `views`. An evaluation keeps a store of the same kind.
"""
