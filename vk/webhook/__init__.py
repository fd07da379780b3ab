"""The admission webhook behind --place, which sends unchanged pods to the node.

It runs in the consumer wherever vk runs. It holds no credentials and asks no cluster: the API
server chooses the namespaces, and names each one's mode in the path that it calls.
"""
