"""What an administrator does to a peering: enrol, install, inspect and remove it."""
