"""Trains as it is told on stdin, a line at a time, and answers each line. `puppet.rs` is its twin.

Importing PyTorch takes seconds, so this process does that once, and forks a child for each run. The
child is the program: it ends as any script does, and this process prints its exit status.
"""

import ctypes
import os
import resource
import signal
import sys

import torch
import torch.nn.functional as F
from torch import nn

import traintape
from classify import digest

STDIN = os.fdopen(0, "rb", buffering=0)


class Run:
    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential()
        self.model.hidden, self.model.act, self.model.head = nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

    def record(self, path, *options):
        options = {name: int(value) for name, value in (option.split("=") for option in options)}
        try:
            self.tape = traintape.start(self.model, self.optimizer, path, **options)
        except OSError as error:
            return error
        return self.tape.path

    def id(self):
        return self.tape.run_id

    def backward(self):
        inputs = torch.randn(16, 8)
        self.optimizer.zero_grad()
        F.cross_entropy(self.model(inputs), (inputs[:, 0] > 0).long()).backward()

    def train(self, steps):
        for _ in range(int(steps)):
            self.backward()
            self.optimizer.step()

    def spin(self):
        print("spinning", flush=True)
        self.train(10**6)

    def spoil(self):
        """One step with a sound loss, and a NaN in a gradient."""
        self.backward()
        self.model.head.bias.grad[0] = torch.nan
        self.optimizer.step()

    def weights(self):
        return digest(self.model.parameters())

    def close(self):
        traintape.stop()

    def fail(self):
        self.model(torch.ones(1, 3))

    def exit(self, status):
        sys.exit(int(status))

    def raise_exit(self, status):
        raise SystemExit(int(status))

    def fail_and_exit(self):
        try:
            self.fail()
        except RuntimeError:
            sys.exit(4)

    def segfault(self):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)

    def limit(self, size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(size), int(size)))

    def handle(self):
        signal.signal(signal.SIGTERM, lambda *_: print("handled", flush=True))

    def ignore(self):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def handle_and_raise_again(self):
        def handler(number, _):
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
            os._exit(0)

        signal.signal(signal.SIGTERM, handler)

    def fork(self, ending):
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        self.train(3)
        if ending == "signal":
            signal.raise_signal(signal.SIGTERM)
        self.close()
        sys.exit(0)

    def lightning(self):
        """Lightning takes SIGTERM for itself while it fits, and then puts back what it found."""
        import lightning
        from lightning.pytorch.utilities.exceptions import SIGTERMException

        from with_lightning import train

        class Terminate(lightning.Callback):
            def on_train_batch_end(self, *_):
                signal.raise_signal(signal.SIGTERM)

        try:
            train(1, [Terminate(), traintape.LightningCallback("disk/lightning.parquet")])
        except SIGTERMException:
            return "stopped by Lightning"


def obey(folder):
    os.chdir(folder)
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run = Run()
    print(os.getpid(), flush=True)
    while (words := STDIN.readline().decode().split()) not in ([], ["return"]):
        answer = getattr(run, words[0])(*words[1:])
        print("done" if answer is None else answer, flush=True)


Run().train(1)  # The optimizer's imports take as long again.
while folder := STDIN.readline().decode().strip():
    if not os.path.isabs(folder):
        continue  # A command for a child that died first.
    if not (child := os.fork()):
        obey(folder)
        break
    print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
