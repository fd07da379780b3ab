"""The work of the commands that change a cluster.

release.py is the one installer: it runs Helm under a lock, and waits for the release's conditions.
`vk peer` and `vk offload` decide in plan.py and act in peer.py. `vk run` starts in run.py. All make
the checks in preflight.py.
"""
