# A guest's default ResourceQuotas. The chart, the agent and `vk invite` all read this file.

# In each mapped namespace. `invitation.quota` replaces any of them.
namespace:
  count/pods: "500"  # Finished ones too, as they take room in etcd.
  count/secrets: "750"  # Each pod has one for its tokens.
  count/configmaps: "250"
  count/services: "100"
  count/endpointslices.discovery.k8s.io: "1000"  # A gateway makes one for each remote endpoint.
  count/poddisruptionbudgets.policy: "50"
  count/persistentvolumeclaims: "50"
  requests.storage: 500Gi

# In the release's namespace, where the gateway makes these for the guest. Both are above the
# gateway's own limits, which leave out the largest Services first and say so.
release:
  count/services: "1100"
  count/endpointslices.discovery.k8s.io: "20000"
