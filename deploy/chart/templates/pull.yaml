{{- /*
A node's old proxy stops before its new one's image is pulled. So while nodes move by their label,
these pods fetch the images ahead, and keep the kubelet from collecting them.
*/}}
{{- range $system, $values := dict "linux" .Values.proxy "windows" .Values.windows }}
{{- if and $values.enabled $values.prepull (eq ($values.nodes | default $.Values.nodes) "labelled") }}
{{- $component := ternary "prepull" "prepull-windows" (eq $system "linux") }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "kubelane.metadata" (list $ $component) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "kubelane.labels" (list $ $component) | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 100%
  template:
    metadata:
      {{- include "kubelane.podMetadata" (list $ $component dict) | nindent 6 }}
    spec:
      automountServiceAccountToken: false
      {{- /* With no priority class, it evicts no pod from a full node. */}}
      {{- include "kubelane.placement" (list $ (omit $values "priorityClassName") $system) | nindent 6 }}
      {{- if eq $system "linux" }}
      # It needs no address, and so no network plugin.
      hostNetwork: true
      initContainers:
        - name: kubelane
          {{- include "kubelane.image" $ | nindent 10 }}
          # Kubelane's image and kube-proxy's both have this.
          command: [/usr/local/bin/kube-proxy, --version]
          {{- include "kubelane.powerless" $ | nindent 10 }}
        {{- with $values.kubeProxyImage }}
        - name: kube-proxy
          image: {{ . }}
          imagePullPolicy: IfNotPresent
          command: [/usr/local/bin/kube-proxy, --version]
          {{- include "kubelane.powerless" $ | nindent 10 }}
        {{- end }}
      containers:
        - {{ include "kubelane.pause" $ | indent 10 | trim }}
      {{- else }}
      {{- include "kubelane.hostProcess" $ | nindent 6 }}
      containers:
        - name: done
          {{- include "kubelane.windowsImage" $ | nindent 10 }}
          {{- include "kubelane.powerShell" $ | nindent 10 }}
          args: ["while ($true) { Start-Sleep -Seconds 3600 }"]
      {{- end }}
{{- end }}
{{- end }}
