"""Two real gloo processes that the whole suite shares, since starting them costs more than most tests."""

import multiprocessing
import os
import pickle
import socket
import traceback
from datetime import timedelta
from multiprocessing.connection import wait


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(rank, port, pipe):
    import torch

    # With these set, Lightning takes the processes as launched, as it does under torchrun.
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        WORLD_SIZE="2",
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        NODE_RANK="0",
    )
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2, timeout=timedelta(seconds=120))
    while (job := pipe.recv()) is not None:
        folder, function, args, kwargs = job
        os.chdir(folder)
        try:
            pipe.send_bytes(pickle.dumps((function(*args, **kwargs), None)))
        except BaseException:
            pipe.send_bytes(pickle.dumps((None, traceback.format_exc())))


class TwoRanks:
    """``pool(function, *args)`` calls a module-level function on both ranks, and returns both results."""

    def __init__(self):
        self.processes, self.pipes = [], []

    def _start(self):
        context, port = multiprocessing.get_context("spawn"), free_port()
        for rank in range(2):
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(rank, port, theirs)))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def __call__(self, function, *args, **kwargs):
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((os.getcwd(), function, args, kwargs))  # noqa: PTH109
        results = {}
        try:
            while len(results) < 2:
                ready = wait([pipe for pipe in self.pipes if pipe not in results], timeout=300)
                assert ready, "the ranks are deadlocked"
                results[ready[0]], failure = pickle.loads(ready[0].recv_bytes())
                assert failure is None, failure
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []
