"""The time that transport and encoding add to a round: `python benchmark/transport.py`.

A round is one TreeUpdate that asks for each request, and one Trees that answers it. The drafter
is another process on loopback, which answers at once with a message that it made beforehand.
The last column is the part that is encoding and decoding; the rest is mostly threads waking up.
"""

import argparse
import multiprocessing
import socket
import statistics
import time
import timeit
from multiprocessing.synchronize import Event

import numpy as np

from sglang_spec.config.access import Access
from sglang_spec.config.address import SCHEMES, Address
from sglang_spec.protocol import messages as m
from sglang_spec.transport import codec
from sglang_spec.transport.base import Peer, Received, Transport
from sglang_spec.transport.connect import connect, listen
from sglang_spec.transport.over_grpc import protobuf

WARM_UP_ROUNDS = 20


def make_update(batch: int) -> m.TreeUpdate:
    """Each request commits three tokens, and has a chain of four under verification."""
    asks = np.array([(req, 1000 + req, 3, 0.1, 7, 1, 12, 4) for req in range(batch)], m.ASK)
    return m.TreeUpdate(
        *(1, 100.0, 5.0),
        asks=asks.tobytes(),
        tokens=np.arange(3 * batch, dtype=m.TOKEN).tobytes(),
        pending=np.arange(4 * batch, dtype=m.TOKEN).tobytes(),
        pending_parents=np.tile(np.arange(4, dtype=m.PARENT), batch).tobytes(),
    )


def make_trees(batch: int, nodes: int) -> m.Trees:
    trees = np.array([(req, 1003 + req, nodes, 1) for req in range(batch)], m.TREE)
    return m.Trees(
        *(1, 100.0, 0.001, 0.002, 1e-5, batch, 4096),
        trees=trees.tobytes(),
        parents=np.tile(np.arange(nodes, dtype=m.PARENT) // 2, batch).tobytes(),
        tokens=np.arange(nodes * batch, dtype=m.TOKEN).tobytes(),
        confidences=np.full(nodes * batch, 0.4, m.CONFIDENCE).tobytes(),
    )


def answer(address: Address, batches: list[int], nodes: int, done: Event) -> None:
    replies = {batch: make_trees(batch, nodes) for batch in batches}
    drafter = listen([address], Access())
    while not done.is_set():
        for event in drafter.receive(0.2):
            if isinstance(event, Received) and isinstance(event.message, m.TreeUpdate):
                drafter.send(event.peer, replies[len(event.message.asks) // m.ASK.itemsize])
    drafter.close()


def time_round(
    target: Transport[m.ToTarget, m.ToDrafter], peer: Peer, update: m.TreeUpdate
) -> float | None:
    started = time.perf_counter()
    target.send(peer, update)
    answered = any(isinstance(event, Received) for event in target.receive(1.0))
    return time.perf_counter() - started if answered else None


def time_coding(scheme: str, batch: int, nodes: int) -> float:
    encoding = {"zmq": codec, "grpc": protobuf}[scheme]
    update, trees = make_update(batch), make_trees(batch, nodes)

    def code() -> None:
        encoding.DRAFTER.decode(encoding.TARGET.encode(update))
        encoding.TARGET.decode(encoding.DRAFTER.encode(trees))

    return statistics.median(timeit.repeat(code, number=1, repeat=30))


def measure(scheme: str, batches: list[int], nodes: int, rounds: int) -> dict[int, list[float]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = Address(scheme, *probe.getsockname())
    processes = multiprocessing.get_context("spawn")
    done = processes.Event()
    drafter = processes.Process(target=answer, args=(address, batches, nodes, done), daemon=True)
    drafter.start()
    target = connect([address], Access())
    try:
        peer, times = Peer(str(address)), {}
        for batch in batches:
            update, samples = make_update(batch), []
            while len(samples) < WARM_UP_ROUNDS + rounds:
                if not drafter.is_alive():
                    raise SystemExit("The drafter's process has ended.")
                if (seconds := time_round(target, peer, update)) is not None:
                    samples.append(seconds)
            times[batch] = samples[WARM_UP_ROUNDS:]
        return times
    finally:
        target.close()
        done.set()
        drafter.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 64, 640])
    parser.add_argument("--nodes", type=int, default=24, help="of each request's tree")
    parser.add_argument("--rounds", type=int, default=300)
    args = parser.parse_args()
    print("| Scheme | Batch | Median, ms | p10 to p90, ms | Per request, us | Coding, ms |")
    print("|---|---|---|---|---|---|")
    for scheme in args.schemes:
        for batch, times in measure(scheme, args.batches, args.nodes, args.rounds).items():
            low, *_, high = (1e3 * seconds for seconds in statistics.quantiles(times, n=10))
            median = 1e3 * statistics.median(times)
            spread, each = f"{low:.2f} to {high:.2f}", 1e3 * median / batch
            coding = 1e3 * time_coding(scheme, batch, args.nodes)
            print(f"| {scheme} | {batch} | {median:.2f} | {spread} | {each:.1f} | {coding:.2f} |")


if __name__ == "__main__":
    main()
