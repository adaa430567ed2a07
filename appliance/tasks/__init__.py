"""Reading tasks, and choosing among them.

`loading` opens a source, `rows` reads its files, and one of the `formats` turns each row into a task. `splits` divides
a recipe's tasks into those for training and those that are held out.
"""
