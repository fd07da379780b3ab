"""What a peering is: its options, its conditions, and every name that vk stores."""
