"""What a NetworkPolicy means, and how it follows a pod to the provider."""
