{{/* The helpers that take a list take the root context, then a component's name. */}}

{{- define "kubelane.name" -}}
{{ (first .).Release.Name }}-{{ index . 1 }}
{{- end }}

{{- define "kubelane.labels" -}}
app.kubernetes.io/name: kubelane
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "kubelane.metadata" -}}
name: {{ include "kubelane.name" . }}
namespace: {{ (first .).Release.Namespace }}
labels:
  {{- include "kubelane.labels" . | nindent 2 }}
{{- end }}

{{/* Also takes the component's values. */}}
{{- define "kubelane.podMetadata" -}}
labels:
  {{- include "kubelane.labels" . | nindent 2 }}
  {{- with (last .).podLabels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with (last .).podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes the root context, a component's values and its operating system. */}}
{{- define "kubelane.placement" -}}
{{- $values := index . 1 -}}
os:
  name: {{ last . }}
nodeSelector:
  {{- toYaml (merge (dict "kubernetes.io/os" (last .)) $values.nodeSelector) | nindent 2 }}
{{- with $values.tolerations }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $values.priorityClassName }}
priorityClassName: {{ . }}
{{- end }}
# A variable for each Service of the namespace would be of no use.
enableServiceLinks: false
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "kubelane.image" -}}
image: {{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "kubelane.apiServerEnv" -}}
- name: KUBERNETES_SERVICE_HOST
  value: {{ .Values.apiServer.host | quote }}
- name: KUBERNETES_SERVICE_PORT
  value: {{ .Values.apiServer.port | quote }}
{{- end }}

{{/* Takes the root context, the account's component, and the role's kind and name. */}}
{{- define "kubelane.grant" -}}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ index . 2 }}
  name: {{ index . 3 }}
subjects:
  - kind: ServiceAccount
    name: {{ include "kubelane.name" . }}
    namespace: {{ (first .).Release.Namespace }}
{{- end }}
