"""The toy trainer's process: an engine that answers with one of two tokens, and REINFORCE on their log-odds."""

import itertools
import json
import math
import socketserver
import sys
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from appliance.trainers.manifest import Manifest, read_own_manifest, write_manifest
from appliance.trainers.protocol import SupervisorClient, exit_when_input_closes, follow_commands
from appliance.utils.files import new_folder
from appliance.utils.step_folders import step_folders, step_name


class ToyWorker:
    """Holds the trained logit, and the copy of it that the engine serves."""

    def __init__(self, settings):
        vocabulary = json.loads(Path(settings["model"], "tokenizer.json").read_text())["model"]["vocab"]
        self.tokens = (vocabulary["a"], vocabulary["an"])
        self.lr = settings["lr"]
        self.checkpoints = Path(settings["folder"], "checkpoints")
        self.step = 0
        self.logit = 0.0
        for newest in step_folders(self.checkpoints)[-1:]:
            manifest = read_own_manifest(newest, "toy")
            self.step = manifest.step
            self.logit = manifest.details["logit"]
        # The tokens take turns, so that every group has mixed rewards.
        self.choices = itertools.cycle(self.tokens)

    def probability(self, token, logit):
        first = 1 / (1 + math.exp(-logit))
        return first if token == self.tokens[0] else 1 - first

    def generate(self):
        token = next(self.choices)
        logprob = math.log(self.probability(token, self.served_logit))
        meta = {
            "output_token_logprobs": [[logprob, token]],
            "completion_tokens": 1,
            "finish_reason": {"type": "length"},
            "weight_version": self.served_version,
        }
        return {"meta_info": meta}

    def train(self, command):
        gradient = 0.0
        for sample in command.segments:
            chose_first = sample.tokens[-1] == self.tokens[0]
            gradient += sample.advantage * (chose_first - self.probability(self.tokens[0], self.logit))
        gradient /= command.denominator
        self.logit += self.lr * gradient
        return {"grad_norm": abs(gradient), "logit": self.logit}

    def send_weights(self, step):
        self.served_logit = self.logit
        self.served_version = str(step)
        return self.served_version

    def save(self, command):
        final = self.checkpoints / step_name(command.step)
        with new_folder(final) as folder:
            write_manifest(folder, Manifest("toy", command.step, {"logit": self.logit}))
        return final


def serve_engine(worker, socket):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(worker.generate()).encode())

        def log_message(self, *_):
            pass

    class Server(socketserver.UnixStreamServer):
        request_queue_size = 128

    threading.Thread(target=Server(socket, Handler).serve_forever, daemon=True).start()


def main():
    exit_when_input_closes()
    settings = json.loads(Path(sys.argv[1]).read_text())
    worker = ToyWorker(settings)
    weight_version = worker.send_weights(worker.step)
    socket = f"{settings['sockets']}/engine.sock"
    serve_engine(worker, socket)
    supervisor = SupervisorClient(f"{settings['sockets']}/supervisor.sock")
    supervisor.hello(f"unix:{socket}", worker.step, weight_version, [])
    follow_commands(supervisor, worker)


if __name__ == "__main__":
    main()
