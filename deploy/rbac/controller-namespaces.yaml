# Needed only when the cloud config chooses balancers by the labels of namespaces.
# Generated from the chart by deploy/render.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubelane-controller-namespaces
rules:
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubelane-controller-namespaces
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kubelane-controller-namespaces
subjects:
  - kind: ServiceAccount
    name: kubelane-controller
    namespace: kube-system
