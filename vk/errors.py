"""The error that a person is meant to read."""

__all__ = ["VkError"]


class VkError(Exception):
    """Names the thing, the cause and the way out. Shown without a traceback."""
