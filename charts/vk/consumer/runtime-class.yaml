# The chart (templates/consumer.yaml) and vk (vk/peering/rights.py) both read this folder. Each adds
# the peering's labels, and replaces these:
#   ${NAME}        the peering's name
#   ${HOME}        the release's namespace
#   ${NAMESPACES}  the offloaded namespaces, as a sorted JSON list
#   ${DYNAMIC}     true if a label can offload further ones, or else false
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: "${NAME}"}
handler: vk
scheduling:
  nodeSelector: {vk/virtual-node: "${NAME}"}
  tolerations:
    - {key: vk/virtual-node, operator: Equal, value: "${NAME}", effect: NoSchedule}
    # A cloud's route controller and Cilium's operator keep these on a node that is not on their
    # network. Offloaded pods use the provider's.
    - {key: node.kubernetes.io/network-unavailable, operator: Exists}
    - {key: node.cilium.io/agent-not-ready, operator: Exists}
