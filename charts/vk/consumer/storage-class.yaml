# With --volumes. Each further --remote-storage-class gets one like it, with a parameter.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: "${NAME}"}
provisioner: ${NAME}.vk
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
allowedTopologies:
  - matchLabelExpressions:
      - {key: vk/virtual-node, values: ["${NAME}"]}
