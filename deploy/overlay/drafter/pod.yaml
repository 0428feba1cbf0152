apiVersion: apps/v1
kind: Deployment
metadata:
  name: any # the kustomization chooses the Deployment
spec:
  template:
    metadata:
      labels:
        sglang-spec/drafts: "true"
    spec:
      volumes:
        - name: sglang-spec
          projected:
            sources:
              - secret:
                  name: sglang-spec-tokens
                  items:
                    - {key: tokens, path: tokens}
              - secret:
                  name: sglang-spec-tls
                  items:
                    - {key: tls.crt, path: tls.crt}
                    - {key: tls.key, path: tls.key}
