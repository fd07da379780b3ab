"""The node's keys: storing, requesting and renewing them."""
