image:
  # The name in the archives of `cargo xtask dist`. Import those on each node, or push them to a
  # registry of yours and name it here.
  repository: kubelane
  # By default the chart's appVersion.
  tag: ""
  # By default the tag, with "-windows".
  windowsTag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# The API server's own address. The proxies cannot use its Service, which they have yet to program.
apiServer:
  # If empty, they take the address from kubeadm's ConfigMap, and the Linux proxy its settings too.
  host: ""
  port: 6443

# It has the keys config.conf and kubeconfig.conf, and must be in the release's namespace.
kubeadmConfigMap: kube-proxy

# The node label kubelane.io/proxy says who serves a node: kubelane, kube-proxy or cleanup.
#   labelled: the proxies run only where it is "kubelane", so installing changes no node.
#   all:      they run everywhere but where it is "kube-proxy" or "cleanup".
# This is for both systems. proxy.nodes and windows.nodes override it.
nodes: labelled

# The proxy on Linux nodes.
proxy:
  enabled: true
  # labelled or all, for Linux alone.
  nodes: ""
  # While nodes is labelled, a small pod on every Linux node holds the image, so that a move never
  # waits for a pull. That takes a pullPolicy other than Always, and cleanup.pauseImage.
  prepull: true
  # Before going back, name kube-proxy's image here, and that pod holds it too.
  kubeProxyImage: ""
  # With apiServer.host, the text of kube-proxy's own file: --set-file proxy.configFile=config.conf.
  # Its settings are kept, its mode too. The exceptions are the path of its kubeconfig, an unset
  # bindAddressHardFail or oomScoreAdj, and with PodMonitors the address for metrics.
  configFile: ""
  # With apiServer.host, fields of a KubeProxyConfiguration, such as clusterCIDR. They override those
  # of configFile. Without either, the mode is nftables. A change rolls out node by node.
  config: {}
  # A privileged init container sets kube-proxy's sysctls, since the proxy has only NET_ADMIN. It
  # warns of any that it cannot set. If this is off, a rebooted node has the kernel's own conntrack
  # size and timeouts, no node ports on 127.0.0.1, and in ipvs mode no ip_forward, unless its
  # sysctl.d sets them.
  setSysctls: true
  # These must be the ports that kubeadm's ConfigMap or configFile names. The kubelet probes the first
  # at the node's address, so healthzBindAddress cannot be loopback.
  healthPort: 10256
  metricsPort: 10249
  # Steers new TCP connections away from backends that do not answer, before Kubernetes notices. One
  # Service opts out with the annotation service.kubelane.io/failover: "false".
  failover: true
  # Beside a config file, only the logging flags count.
  extraArgs: []
  extraEnv: []
  # For 10,000 Services of 10 backends, with the kernel's tables, which are charged to the pod. There
  # is no limit: a proxy that is killed stops updating.
  resources:
    requests: {cpu: 10m, memory: 48Mi}
  securityContext:
    # A container's capabilities reach only root.
    runAsUser: 0
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL], add: [NET_ADMIN]}
    seccompProfile: {type: RuntimeDefault}
  priorityClassName: system-node-critical
  nodeSelector: {}
  tolerations: [{operator: Exists}]
  # Where Helm finds that the running pods can hand their node over, it makes maxUnavailable the
  # maxSurge, and no health port closes. Set rollingUpdate.maxSurge to decide that yourself.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 10%}
  minReadySeconds: 10
  podLabels: {}
  podAnnotations: {}

# For the script "preflight" beside this file, which sets it. Leave it empty in a release.
preflight:
  nodes: []

# The proxy on Windows nodes, in a host-process container. It needs containerd 1.7 or later.
windows:
  enabled: false
  # labelled or all, for Windows alone.
  nodes: ""
  # While nodes is labelled, a pod on every Windows node holds the image.
  prepull: true
  # The HNS network that the CNI plugin made, such as cbr0, vxlan0, Calico or azure. If empty, each
  # node's variable KUBE_NETWORK must name it: on EKS the name differs from node to node.
  networkName: ""
  # On an overlay each node needs a source VIP of its own. This names the HNS endpoint that has it,
  # such as Calico_ep.
  sourceVipEndpoint: ""
  # Or, where no endpoint has it, as with flannel: PowerShell that prints it.
  sourceVipCommand: ""
  healthPort: 10256
  metricsPort: 10249
  # Flags such as --enable-dsr.
  extraArgs: []
  extraEnv: []
  # As on Linux; not measured on Windows.
  resources:
    requests: {cpu: 10m, memory: 48Mi}
  priorityClassName: system-node-critical
  nodeSelector: {}
  tolerations: [{operator: Exists}]
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 10%}
  minReadySeconds: 10
  podLabels: {}
  podAnnotations: {}

# The load balancer controller.
controller:
  enabled: false
  # openstack or azure.
  provider: ""
  # Serve Services of this class. That is safe beside the cloud-controller-manager.
  loadBalancerClass: kubelane.io/load-balancer
  # Serve Services with no class. Turn off the cloud-controller-manager's Service controller first.
  defaultClass: false
  # Part of the names in the cloud. To take over, it must be the cloud-controller-manager's --cluster-name.
  clusterName: kubernetes
  # A Secret of yours in the release's namespace. All its keys are mounted in /etc/config, and an
  # edit needs no restart.
  cloudConfig:
    # By default the cloud-controller-manager's: cloud-config with the key cloud.conf for OpenStack,
    # azure-cloud-provider with the key cloud-config for Azure.
    secretName: ""
    key: ""
    # Watch the Secret through the API server instead of mounting it.
    watch: false
  rbac:
    # For an azure.json that chooses balancers by the labels of namespaces.
    readNamespaces: false
    # All Leases in kube-system rather than its own, for a Lease name given in extraArgs.
    anyLease: false
  # Have /metrics ask for a token whose user may get that path.
  protectMetrics: true
  replicas: 2
  # HTTPS, for health and metrics. Azure's cloud-controller-manager has the same on the host's network.
  port: 10268
  # For a cloud whose API or metadata service pods cannot reach.
  hostNetwork: false
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  # For 100 load balancers among 2,000 Services, and 1,000 nodes.
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
    - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists, effect: NoSchedule}
    - {key: CriticalAddonsOnly, operator: Exists}
  # If empty, replicas prefer different nodes and zones.
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  serviceAccountAnnotations: {}

# To free memory after going back: removes what the proxy wrote from nodes labelled
# kubelane.io/proxy=cleanup, once the proxy's pod has gone. A pod is ready when its node is clean.
# Turn it off before a node comes back.
cleanup:
  linux: false
  # Removes every load balancer of windows.networkName. kube-proxy replaces them when it starts, so
  # going back to it needs no clean-up.
  windows: false
  # Keeps a Linux pod up afterwards, and those of proxy.prepull too. Where nodes cannot pull this,
  # name their runtime's sandbox image.
  pauseImage: registry.k8s.io/pause:3.10

monitoring:
  # PodMonitors for the Prometheus Operator. The proxies' metrics, which need no credentials, then
  # listen on all the node's addresses.
  podMonitors:
    enabled: false
    labels: {}
    interval: 30s
    # A Secret with the token for the controller's /metrics in the key "token". If empty, the chart
    # makes one that is good for nothing else.
    tokenSecret: ""
  # A PrometheusRule with files/alerts.yaml.
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap with files/dashboard.json, for Grafana's sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
