"""policyport serve"""

import logging
from typing import Annotated

from typer import Argument, Option

from policyport.cli.options import Provider, Target, Threads, Verbose
from policyport.cli.terminal import print_lines, working
from policyport.contract.errors import InputError

_DEFAULT_REPLICAS = 2


def serve(
    bundles: Annotated[
        list[str], Argument(metavar="DIR", help="Bundles. Each model is named after its folder.")
    ],
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes any free port.")] = 8000,
    target: Target = "onnx",
    threads: Threads = 1,
    provider: Provider = None,
    ray: Annotated[bool, Option("--ray", help="Run as Ray Serve replicas, on a new local Ray.")] = False,
    ray_address: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run the replicas on this Ray cluster instead.")
    ] = None,
    replicas: Annotated[
        int | None,
        Option(metavar="N", min=1, help=f"How many replicas on Ray. [default: {_DEFAULT_REPLICAS}]"),
    ] = None,
    verbose: Verbose = False,
) -> None:
    """Answer requests in the Open Inference Protocol and TensorFlow Serving's REST API."""
    with working(as_json=False, verbose=verbose):
        from policyport import serving

        if replicas and not (ray or ray_address):
            raise InputError("--replicas needs --ray or --ray-address. Without them there is one process.")
        serving.require_libraries()
        from policyport.runtime.hardware import Hardware
        from policyport.serving.local import LocalServer
        from policyport.serving.on_ray import RayServer

        folders, hardware = serving.named_folders(bundles), Hardware(threads, provider)
        server: LocalServer | RayServer
        if ray or ray_address:
            server = RayServer(
                folders, host, port, target, ray_address or None, replicas or _DEFAULT_REPLICAS, hardware
            )
        else:
            server = LocalServer(folders, host, port, target, hardware)
    log = logging.getLogger("policyport.serve")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    print_lines("", [f"Serving {', '.join(folders)} at {server.url}"])
    print_lines("", (f"{name}: {share}" for name, share in server.provider_shares.items() if share))
    server.run()
