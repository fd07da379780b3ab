"""What the commands that change a cluster do.

`vk peer` and `vk offload` find the clusters in planning.py, decide in plan.py and act in peer.py.
`vk run` starts in run.py, and sets its peering up in run_setup.py. All make the checks in
preflight.py. provider.py is the provider's half of an install, which `vk invite` runs alone;
guest.py then stands in for it on the consumer's side.
"""
