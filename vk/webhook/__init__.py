"""The admission webhook behind --place, which sends unchanged pods and their claims to the node.

Each of vk's replicas serves it. The API server chooses the namespaces, and names each one's mode in
the path that it calls. A cluster that does not answer delays a review, and never fails it.
"""
