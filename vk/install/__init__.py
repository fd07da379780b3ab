"""What the commands that change a cluster do: `vk peer`, `unpeer`, `run`, `enrol` and `liqo`.

`vk peer` decides in plan.py and acts in peer.py. `vk run` starts in run.py, and sets its peering up
in run_setup.py. Both make the checks in preflight.py. provider.py is the provider's half of an
install, which needs no consumer.
"""
