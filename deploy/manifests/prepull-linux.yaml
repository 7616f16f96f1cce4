# Holds the image on every Linux node, before it is set in kube-proxy's own DaemonSet.
# Generated from the chart by deploy/render.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kubelane-prepull
  namespace: kube-system
  labels:
    app.kubernetes.io/name: kubelane
    app.kubernetes.io/instance: "kubelane"
    app.kubernetes.io/component: prepull
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kubelane
      app.kubernetes.io/instance: "kubelane"
      app.kubernetes.io/component: prepull
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 100%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kubelane
        app.kubernetes.io/instance: "kubelane"
        app.kubernetes.io/component: prepull
    spec:
      automountServiceAccountToken: false
      os:
        name: linux
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      # A variable for each Service of the namespace would be of no use.
      enableServiceLinks: false
      # It needs no address, and so no network plugin.
      hostNetwork: true
      initContainers:
        - name: kubelane
          image: kubelane:0.2.0
          imagePullPolicy: IfNotPresent
          # Kubelane's image and kube-proxy's both have this.
          command: [/usr/local/bin/kube-proxy, --version]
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
