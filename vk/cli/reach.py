"""vk reach"""

import click


@click.command(hidden=True)
@click.argument("server")
@click.option("--ca", default="", help="In PEM. Default: the system's roots.")
@click.option("--tls-name", help="The name to expect in the server's certificate.")
def reach(server: str, ca: str, tls_name: str | None) -> None:
    """Try the API server at SERVER, and leave any error as this pod's termination message.

    `vk peer` runs this in a pod, to find out which cluster can dial the other.

    \b
    Examples:
      vk reach https://203.0.113.7:6443 --ca "$(cat ca.crt)"
    """
    import asyncio
    from pathlib import Path

    from vk.kube import cluster
    from vk.kube.credentials import ClusterAccess, Credential

    access = ClusterAccess("provider", server, Credential(), ca.encode() or None, tls_name)
    if problem := asyncio.run(cluster.why_unreachable(access)):
        Path("/dev/termination-log").write_text(problem)
