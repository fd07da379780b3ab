"""What `vk.pods` and `vk.reflect` share: both clusters as last seen, and the marks on copies."""
