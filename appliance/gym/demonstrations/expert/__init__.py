"""Demonstrations from gold patches: a scripted expert takes the model's place in a real episode.

`policy` plugs the expert into an episode, and `expert` is its script. `edits` splits the gold patch into edits,
`navigator` finds the way to each from what `knowledge` has seen, and `toolsets` writes the calls for each agent.
"""
