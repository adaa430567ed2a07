"""The supervisor: one detached process for each run, which sets the run up, plays its episodes and drives the trainer.

A run takes this path:

1. `launch.start_run`, in the user's command, locks the run's folder and starts the process, whose entry is `main.main`.
2. `setup.RunSetup` starts the sandbox runtime, reads the tasks, gets the model, and runs the trainer's own set-up.
3. `restarts.TrainerRestarter` starts the trainer's process, and starts another if that one dies.
4. `train_loop.TrainLoop` repeats the step: take a batch, train on it, send the weights to the engine, and save and
   evaluate when that is due. `appliance.rollout` names the path of each episode.

Meanwhile `controller.RunController` carries out what an operator asks over `control_socket`, and `heartbeat` shows
viewers that the run is alive.
"""
