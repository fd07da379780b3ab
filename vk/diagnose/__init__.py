"""What `vk status` and `vk doctor` find out. Nothing here changes a peering."""
