"""Rollouts: playing episodes, scheduling groups of them, and turning their rewards into advantages.

One training episode takes this path:

1. `task_sampler.epoch_order` draws a task, and `task_queue.AdmissionQueue` passes it on once it is admitted.
2. `scheduler.Scheduler.admit` begins a group of episodes on the task, if a step will have room for the group.
3. `dispatcher.Dispatcher.play_group` gives each episode one of the `train.concurrency` slots.
4. `episode.EpisodeRunner.run` takes a sandbox from `sandbox_pool.SandboxPool`, and runs the agent in it. The agent
   talks to a gateway `Session` made by the `policy.Policy`, which records the tokens of each turn.
5. `grading.grader.Grader.grade` runs the hidden tests on the agent's patch, and the reward is stored.
6. When the group's last episode has ended, `advantages.assign_advantages` compares the rewards.
7. `supervisor.train_loop.TrainLoop` takes the group from `Scheduler.next_batch`, packs its tokens with
   `advantages.build_batch`, and sends them to the trainer with `trainers.handle.TrainerHandle.train`.

An evaluation's episodes take only steps 3 to 5. `harness.Harness` assembles the parts for those steps.
"""
