# Needed only with --enable-dynamic-reloading, to read the cloud config from a Secret.
# Generated from the chart by deploy/render.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kubelane-controller-secret
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [secrets]
    # The value of --cloud-config-secret-name.
    resourceNames: [azure-cloud-provider]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kubelane-controller-secret
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: kubelane-controller-secret
subjects:
  - kind: ServiceAccount
    name: kubelane-controller
    namespace: kube-system
