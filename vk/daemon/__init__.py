"""The processes: which parts each one starts, and how it stops."""
