"""What `vk.pods` and `vk.reflect` share: caches of both clusters, and the marks on copies."""
