"""SWE-RL Appliance: train a coding agent with reinforcement learning on one machine or a cluster.

The supported interface is the `appliance` command, the recipe keys, the task file, and the names that
`appliance.agents` exports. Every other module is private and may change in any release.

To read the code, begin with `appliance.supervisor`, which names the path of a run, and `appliance.rollout`, which
names the path of an episode.
"""
