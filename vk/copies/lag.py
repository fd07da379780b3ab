"""A new pod's requests are refused until the consumer's API server has seen the pod itself.

Its Node authorizer and NodeRestriction read pods from a cache, which may be behind vk's watch.
Nothing here touches a cluster.
"""

from vk.kube.errors import ApiError

SHORTEST_WAIT = 0.005  # The lag is usually a few milliseconds.
LONGEST_WAIT = 0.5


def may_be_lag(error: ApiError) -> bool:
    """Whether this is how the consumer refuses a request for a pod that it has yet to see.

    The authorizer answers 403. If another pod on the node has the same ServiceAccount, a request
    for a token gets past that, and NodeRestriction answers 404 for the pod.
    """
    is_pod_unknown = error.status == 404 and error.message.startswith(('pod "', 'pods "'))
    return error.role == "consumer" and (error.status == 403 or is_pod_unknown)


def next_wait(refused_for: float) -> float:
    """Return the seconds until the next try, given the seconds since the first refusal.

    The pod thus starts at most half as late again as the lag itself makes it.
    """
    return min(max(refused_for / 2, SHORTEST_WAIT), LONGEST_WAIT)
