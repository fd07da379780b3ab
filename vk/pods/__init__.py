"""Runs the consumer's pods in the provider, with what they depend on, and reports back."""

from vk.pods.pods import NoSuchPod, NotStarted, Pods, RunsNothing

__all__ = ["NoSuchPod", "NotStarted", "Pods", "RunsNothing"]
