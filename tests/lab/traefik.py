"""Real Traefik, which serves the consumer's Ingresses from that cluster's node."""

import os
from contextlib import contextmanager

from tests.lab import tools

PORT = 8088


def program():
    return tools.conda("traefik", "traefik 3.7.*") / "traefik"


@contextmanager
def running(lab, namespace):
    """Serve one namespace's Ingresses for the block. Yields the address and the port."""
    node = lab.consumer.node
    kubeconfig = lab.folder / f"traefik-{namespace}.kubeconfig"
    kubeconfig.write_text(lab.consumer.kubectl("config", "view", "--minify", "--flatten"))
    flags = (
        f"--entrypoints.web.address=:{PORT}",
        f"--providers.kubernetesingress.namespaces={namespace}",
        "--global.checknewversion=false",
    )
    with (
        (lab.folder / "logs" / "traefik.log").open("a") as log,
        lab.popen(
            program(),
            *flags,
            host=node.name,
            env={"KUBECONFIG": os.fspath(kubeconfig)},
            stdout=log,
            stderr=log,
        ),
    ):
        yield node.ip, PORT
