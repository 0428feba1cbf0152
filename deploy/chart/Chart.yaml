apiVersion: v2
name: sglang-spec
description: SGLang servers of large models that take drafts from SGLang servers of small ones
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"
