# What the controller needs for its work with ordinary settings, for either cloud.
# Generated from the chart by deploy/render.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kubelane-controller
  namespace: kube-system
  labels:
    app.kubernetes.io/name: kubelane
    app.kubernetes.io/instance: "kubelane"
    app.kubernetes.io/component: controller
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubelane-controller
rules:
  # Providers record what they made in annotations.
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [services/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # Events are read to notice another controller at work on the same Services.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch, list, watch]
  # Its UID tells this cluster from another of the same name.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
  # Azure only.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubelane-controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kubelane-controller
subjects:
  - kind: ServiceAccount
    name: kubelane-controller
    namespace: kube-system
---
# Leases are in kube-system wherever the controller runs, so that all its replicas meet there.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kubelane-controller
  namespace: kube-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kubelane-controller
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: kubelane-controller
subjects:
  - kind: ServiceAccount
    name: kubelane-controller
    namespace: kube-system
