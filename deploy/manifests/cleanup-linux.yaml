# Removes Kubelane's tables from Linux nodes labelled kubelane.io/proxy=cleanup.
# Generated from the chart by deploy/render.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kubelane-cleanup
  namespace: kube-system
  labels:
    app.kubernetes.io/name: kubelane
    app.kubernetes.io/instance: "kubelane"
    app.kubernetes.io/component: cleanup
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kubelane
      app.kubernetes.io/instance: "kubelane"
      app.kubernetes.io/component: cleanup
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kubelane
        app.kubernetes.io/instance: "kubelane"
        app.kubernetes.io/component: cleanup
    spec:
      automountServiceAccountToken: false
      hostNetwork: true
      os:
        name: linux
      nodeSelector:
        kubernetes.io/os: linux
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
                  app.kubernetes.io/component: proxy
      initContainers:
        - name: cleanup
          image: kubelane:0.2.0
          imagePullPolicy: IfNotPresent
          command: [/usr/local/bin/kubelane]
          args: [proxy, --cleanup]
          resources:
            requests: {cpu: 1m, memory: 8Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              add:
              - NET_ADMIN
              drop:
              - ALL
            readOnlyRootFilesystem: true
            runAsUser: 0
            seccompProfile:
              type: RuntimeDefault
          terminationMessagePolicy: FallbackToLogsOnError
      containers:
        - name: done
          image: registry.k8s.io/pause:3.10
          resources:
            requests: {cpu: 1m, memory: 8Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
