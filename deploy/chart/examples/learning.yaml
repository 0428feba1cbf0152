# Each night, the drafter learns from the target's answers of that day. Make the ReadWriteMany claims
# `logs` and `adapters` first. The logs hold your users' prompts and answers.
defaults:
  resources:
    limits: {nvidia.com/gpu: 1}

targets:
  - name: chat
    model: Qwen/Qwen3-32B
    args:
      - --log-requests
      - --log-requests-level=3
      - --log-requests-format=json
      - --log-requests-target=/logs
    volumes:
      - {name: logs, persistentVolumeClaim: {claimName: logs}}
    volumeMounts:
      - {name: logs, mountPath: /logs}

drafters:
  - name: small
    model: Qwen/Qwen3-0.6B
    replicas: 2
    adapters:
      claim: adapters
      training:
        - {target: chat, logsClaim: logs, schedule: "0 3 * * *"}
