{{- $monitors := .Values.monitoring.podMonitors }}
{{- if and .Values.controller.enabled .Values.controller.protectMetrics $monitors.enabled (not $monitors.tokenSecret) }}
{{- $self := list . "scraper" }}
{{- $name := include "kubelane.name" $self -}}
# The PodMonitor's token for the controller's /metrics. It is good for nothing else.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kubelane.metadata" $self | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  {{- include "kubelane.metadata" $self | nindent 2 }}
  annotations:
    kubernetes.io/service-account.name: {{ $name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  - nonResourceURLs: [/metrics]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
{{ include "kubelane.grant" (concat $self (list "ClusterRole" $name)) }}
{{- end }}
