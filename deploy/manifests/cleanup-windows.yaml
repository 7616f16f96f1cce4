# Removes all load balancers from Windows nodes labelled kubelane.io/proxy=cleanup.
# Set --network-name. Going back to kube-proxy needs no clean-up.
# Generated from the chart by deploy/render.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kubelane-cleanup-windows
  namespace: kube-system
  labels:
    app.kubernetes.io/name: kubelane
    app.kubernetes.io/instance: "kubelane"
    app.kubernetes.io/component: cleanup-windows
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kubelane
      app.kubernetes.io/instance: "kubelane"
      app.kubernetes.io/component: cleanup-windows
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kubelane
        app.kubernetes.io/instance: "kubelane"
        app.kubernetes.io/component: cleanup-windows
    spec:
      automountServiceAccountToken: false
      hostNetwork: true
      securityContext:
        windowsOptions:
          hostProcess: true
          # HNS takes writes only from an administrator.
          runAsUserName: NT AUTHORITY\SYSTEM
      os:
        name: windows
      nodeSelector:
        kubernetes.io/os: windows
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      # A variable for each Service of the namespace would be of no use.
      enableServiceLinks: false
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: kubelane.io/proxy
                    operator: In
                    values: [cleanup]
        # A proxy that is still running would write it all again.
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              namespaceSelector: {}
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: kubelane
                  app.kubernetes.io/component: proxy-windows
            # HNS does not tell whose a load balancer is, so kube-proxy's would go too.
            - topologyKey: kubernetes.io/hostname
              namespaces: [kube-system]
              labelSelector:
                matchExpressions:
                  - key: k8s-app
                    operator: In
                    values: [kube-proxy, kube-proxy-windows]
      initContainers:
        - name: cleanup
          image: kubelane:0.2.0-windows
          imagePullPolicy: IfNotPresent
          command: ["%CONTAINER_SANDBOX_MOUNT_POINT%/kubelane.exe"]
          args:
            - proxy
            - --network-name=cbr0
            - --cleanup
          terminationMessagePolicy: FallbackToLogsOnError
      containers:
        # A DaemonSet restarts a container that exits. This PowerShell is the node's own.
        - name: done
          image: kubelane:0.2.0-windows
          imagePullPolicy: IfNotPresent
          command: ['C:\Windows\System32\WindowsPowerShell\v1.0\powershell.exe', -NoProfile, -NonInteractive, -Command]
          args: ["while ($true) { Start-Sleep -Seconds 3600 }"]
