"""A Ray node for one lane. It starts while Flower is still importing the app.

Usage: python ray_head.py PORT CPUS GPUS
"""

import sys
import time

from ray.cluster_utils import Cluster


def main() -> None:
    port, cpus, gpus = map(int, sys.argv[1:])
    # Unlike `ray start`, this takes no fixed port, so several can run side by side.
    cluster = Cluster()
    cluster.add_node(
        gcs_server_port=port,
        num_cpus=cpus,
        num_gpus=gpus,
        object_store_memory=None,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        dashboard_agent_listen_port=0,
    )
    while cluster.remaining_processes_alive():
        time.sleep(0.5)


if __name__ == "__main__":
    main()
