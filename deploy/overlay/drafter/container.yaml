# A JSON patch, because a merge would replace the owner's arguments. It can only append to lists
# that are there: give a container that lacks them `args: []` and `volumeMounts: []`.
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --enable-metrics}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --speculative-algorithm=SPECTRE}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --spectre-role=draft}
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --spectre-listen=grpc://0.0.0.0:30009
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --spectre-token-file=/etc/sglang-spec/tokens
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --spectre-tls-cert=/etc/sglang-spec/tls.crt
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --spectre-tls-key=/etc/sglang-spec/tls.key
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: {name: sglang-spec, mountPath: /etc/sglang-spec, readOnly: true}
