"""What every long-running vk process shares: ports, probes, and the memory of its streams."""
