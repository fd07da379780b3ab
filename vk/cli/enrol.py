"""vk enrol"""

from pathlib import Path

import click

from vk.cli import options
from vk.errors import VkError


@click.command(short_help="Give a node keys, or repair them.")
@options.name
@options.consumer
@options.server
@options.state
@options.lifetime
def enrol(
    name: str,
    kubeconfig: str | None,
    context: str | None,
    server: str | None,
    state_dir: Path | None,
    state_secret: tuple[str, str] | None,
    certificate_lifetime: int,
) -> None:
    """Give the node NAME its keys, or replace damaged or expired ones.

    It needs an admin's kubeconfig for the consumer. Keys that still work are kept, and a
    running vk picks up new ones by itself. `vk run` and `vk peer` enrol a new node themselves.

    \b
    Example:
      vk enrol edge --state-dir /var/lib/vk
    """
    import asyncio

    from vk.identity.store import Folder, SecretStore, Store
    from vk.kube import kubeconfig as kubeconfigs
    from vk.kube.api import Api
    from vk.kube.resources import timestamp
    from vk.names import PEERING_LABEL
    from vk.peering import checks, standalone
    from vk.peering import enrol as enrolment

    if state_dir and state_secret:
        raise VkError("--state-dir and --state-secret exclude each other. Give one.")
    access = kubeconfigs.load("consumer", kubeconfig, context)

    async def work() -> None:
        async with Api(access) as admin:
            store: Store = (
                SecretStore(admin, *state_secret, {PEERING_LABEL: name})
                if state_secret
                else Folder(state_dir or standalone.default_folder(name, access))
            )
            await checks.reach(admin)
            await checks.rights(admin, enrolment.RULES)
            state = await enrolment.enrol(
                admin, store, name, server=server, lifetime=certificate_lifetime
            )
        click.echo(f"{name} is enrolled until {timestamp(state.client.expires)}, in {store.where}.")

    asyncio.run(work())
