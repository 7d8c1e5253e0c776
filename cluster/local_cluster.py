"""A Ray head and N worker nodes on this machine, on loopback only, until Ctrl-C or SIGTERM ends exactly those.

It prints one JSON line: `address` (for --address), `url` (for dsio submit), `environment` (which clients must set)
and `nodes` (each worker's id and process id). The nodes inherit this script's AWS_* variables.
"""

import argparse
import json
import os
import secrets
import signal
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def serve(workers: int, cpus: int, port: int, private: str) -> None:
    for_clients = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    os.environ.update(for_clients, RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/")
    os.environ["RAY_TMPDIR"] = private  # also keeps a plain ray.init() elsewhere from joining this cluster
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    # Without this file in its home, a head asks three clouds' metadata services where it runs.
    Path(private, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    home, os.environ["HOME"] = str(Path.home()), private
    from ray.cluster_utils import Cluster

    cluster = Cluster(shutdown_at_exit=False)
    try:
        cluster.add_node(
            num_cpus=0,
            include_dashboard=True,
            dashboard_host="127.0.0.1",
            dashboard_port=port,
            dashboard_agent_listen_port=free_port(),
        )
        os.environ["HOME"] = home
        nodes = [cluster.add_node(num_cpus=cpus, dashboard_agent_listen_port=free_port()) for _ in range(workers)]
        about = [{"id": node.node_id, "pid": node.all_processes["raylet"][0].process.pid} for node in nodes]
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has put its own in place
        url = f"http://127.0.0.1:{port}"
        print(
            json.dumps({"address": cluster.address, "url": url, "environment": for_clients, "nodes": about}), flush=True
        )
        while True:
            time.sleep(60)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cpus", type=int, default=1, help="of each worker node")
    parser.add_argument("--port", type=int, default=8265, help="of the Jobs API; 0 takes a free one")
    arguments = parser.parse_args()
    for name in (signal.SIGINT, signal.SIGTERM):
        signal.signal(name, signal.default_int_handler)
    # A short path, since Ray's sockets lie below it.
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder,
        suppress(KeyboardInterrupt),
    ):
        serve(arguments.workers, arguments.cpus, arguments.port or free_port(), folder)
