"""The admission webhook behind --place, which sends unchanged pods to the node.

Each of vk's replicas serves it. An answer needs no option and no request to a cluster: the API
server chooses the namespaces, and names each one's mode in the path that it calls.
"""
