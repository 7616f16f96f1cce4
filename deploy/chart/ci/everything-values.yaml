# Every optional part.
image: {repository: registry.example.com/net/kubelane, tag: "1.2", pullSecrets: [registry]}
proxy:
  kubeProxyImage: registry.example.com/kube-proxy:v1.34.3
  updateStrategy: {rollingUpdate: {maxSurge: 10%}}
  extraArgs: [--v=3]
  extraEnv: [{name: NO_PROXY, value: "*"}]
  nodeSelector: {pool: edge}
  podLabels: {team: net}
  podAnnotations: {example.com/owner: net}
  resources: {limits: {memory: 1Gi}}
windows:
  enabled: true
  networkName: Calico
  sourceVipCommand: (Get-HnsEndpoint | Where-Object Name -eq Calico_ep).IPAddress
controller:
  enabled: true
  provider: azure
  defaultClass: true
  cloudConfig: {secretName: azure, key: azure.json, watch: true}
  rbac: {readNamespaces: true, anyLease: true}
  protectMetrics: true
  extraArgs: [--leader-elect-resource-name=balancers]
  extraEnv: [{name: SSL_CERT_FILE, value: /etc/roots/ca.crt}]
  extraVolumes: [{name: roots, configMap: {name: roots}}]
  extraVolumeMounts: [{name: roots, mountPath: /etc/roots}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
  podLabels: {azure.workload.identity/use: "true"}
  serviceAccountAnnotations: {azure.workload.identity/client-id: 00000000-0000-0000-0000-000000000000}
cleanup: {linux: true, windows: true}
monitoring:
  podMonitors: {enabled: true, labels: {release: prometheus}, tokenSecret: prometheus-token}
  alerts: {enabled: true, labels: {release: prometheus}}
  dashboard: {enabled: true}
