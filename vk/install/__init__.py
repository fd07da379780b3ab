"""What an admin does to a peering: enrol, peer and unpeer."""
