{{- if .Values.controller.enabled }}
{{- $name := include "kubelane.name" (list . "controller") -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kubelane.metadata" (list . "controller") | nindent 2 }}
  {{- with .Values.controller.serviceAccountAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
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
  {{- if eq (include "kubelane.provider" .) "azure" }}
  # Azure only.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
{{ include "kubelane.grant" (list . "controller" "ClusterRole" $name) }}
---
# Leases are in kube-system wherever the controller runs, so that all its replicas meet there.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: kube-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
  {{- if .Values.controller.rbac.anyLease }}
    verbs: [get, create, update]
  {{- else }}
    resourceNames: [{{ include "kubelane.leases" . }}]
    verbs: [get, update]
  # A create cannot be limited by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: kube-system
{{ include "kubelane.grant" (list . "controller" "Role" $name) }}
{{- end }}
