# docker compose -f compose.yaml -f deploy/compose.8gpu.yaml up --build
# Two prefill workers at TP 2 and a decode worker at TP 4. See docs/deploying.md for other degrees.

x-worker: &worker
  image: baton-serve:cuda
  # CUDA IPC needs the workers in the same namespaces, and each to see the others' cards.
  pid: service:namespaces
  ipc: service:namespaces
  init: false
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }
  ulimits: { memlock: -1 }

x-engine: &engine
  BATON_DEVICE: cuda
  BATON_MAX_MODEL_LEN:
  BATON_QUANTIZATION:

services:
  gateway:
    image: baton-serve:cuda
    build:
      context: .
      args: { TORCH: cuda }

  # Holds what the workers share, so that any of them can restart.
  namespaces:
    image: baton-serve:cuda
    pull_policy: never
    init: true
    restart: unless-stopped
    entrypoint: [sleep, infinity]
    healthcheck: { test: [CMD, "true"], interval: 5s }
    network_mode: none
    ipc: shareable
    shm_size: 16gb # for NCCL

  decode:
    <<: *worker
    environment:
      <<: *engine
      BATON_TENSOR_PARALLEL_SIZE: ${DECODE_TP:-4}
      BATON_GPUS: ${DECODE_GPUS:-0,1,2,3}

  prefill:
    <<: *worker
    environment:
      <<: *engine
      BATON_TENSOR_PARALLEL_SIZE: ${PREFILL_TP:-2}
      BATON_GPUS: ${PREFILL_GPUS:-4,5}

  prefill-b:
    <<: *worker
    extends: { file: compose.yaml, service: prefill }
    environment:
      <<: *engine
      BATON_TENSOR_PARALLEL_SIZE: ${PREFILL_TP:-2}
      BATON_GPUS: ${PREFILL_B_GPUS:-6,7}
