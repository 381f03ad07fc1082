"""Runs one Ray node until it is killed, as `ray.cluster_utils` does. The argument holds its parameters, as JSON."""

import json
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams


class QuietNode(Node):
    def start_api_server(self, **_):
        """Even with no dashboard and no usage statistics, it would ask DNS and the clouds' metadata services."""


parameters = json.loads(sys.argv[1])
head = "gcs_address" not in parameters
node = QuietNode(RayParams(**parameters), head=head, spawn_reaper=False)
print("The node is up.", flush=True)
signal.pause()
