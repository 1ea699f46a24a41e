"""Two nodes on one machine: network namespaces that a cable joins to each other, and to no more.

Needs Linux, root and iproute2.
"""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

ADDRESSES = "192.0.2.1", "192.0.2.2"  # set aside for documentation, so no real host has them
INTERFACE = "cable"


@contextmanager
def two_nodes() -> Iterator[list[list[str]]]:
    """For each node, the words that run a command on it."""
    with ExitStack() as stack:
        pids = []
        for _ in ADDRESSES:  # each holds its namespace, until its input closes
            words = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
            holder = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(holder).stdout.readline()  # type: ignore[union-attr]
            pids.append(holder.pid)
        nodes = [["nsenter", f"--net=/proc/{pid}/ns/net"] for pid in pids]
        lines = [(0, f"link add {INTERFACE} type veth peer name {INTERFACE} netns {pids[1]}")]
        for k, address in enumerate(ADDRESSES):
            lines += [(k, f"address add {address}/30 dev {INTERFACE}")]
            lines += [(k, f"link set {name} up") for name in ("lo", INTERFACE)]
        for k, line in lines:
            subprocess.run([*nodes[k], "ip", *line.split()], check=True)
        yield nodes
