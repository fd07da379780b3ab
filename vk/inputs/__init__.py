"""Reading what a user gives: files, YAML and JSON, and the limits on each."""
