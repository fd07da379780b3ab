import pytest

from vk.copies.events import is_worth_forwarding


@pytest.mark.parametrize(
    ("kind", "reason", "message", "forwarded"),
    [
        ("Normal", "Scheduled", "Successfully assigned a/b to c", False),
        ("Normal", "Created", "Created container: main", False),
        ("Normal", "Pulled", 'Container image "a:1" already present on machine', False),
        ("Normal", "Pulling", 'Pulling image "a:1"', True),
        ("Normal", "Pulled", 'Successfully pulled image "a:1" in 2s', True),
        ("Normal", "Started", "Started container main", True),
        ("Normal", "Killing", "Stopping container main", True),
        ("Warning", "Failed", "Error: failed to create containerd task", True),
        ("Warning", "Created", "Another controller's word", True),
    ],
)
def test_only_events_that_add_nothing_are_left_out(kind, reason, message, forwarded):
    assert is_worth_forwarding({"type": kind, "reason": reason, "message": message}) == forwarded


@pytest.mark.parametrize("kind", ["Normal", "Warning"])
def test_only_warnings_about_vks_init_container_are_forwarded(kind):
    about = {"fieldPath": "spec.initContainers{vk-network}"}
    event = {"type": kind, "reason": "Pulling", "message": "", "about": about}
    assert is_worth_forwarding(event) is (kind == "Warning")
