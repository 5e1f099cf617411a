# docker compose --project-directory . -f deploy/compose.rdma.yaml up --build [SERVICE...]
# One host of several, on the host's network, which RoCE needs. See docs/deploying.md.

x-baton: &baton
  image: baton-serve:rdma
  build:
    context: .
    args: { TORCH: cuda, EXTRAS: rdma }
  network_mode: host
  restart: unless-stopped
  stop_grace_period: 45s # a drain takes up to 30
  env_file:
    - { path: .env, required: false } # any BATON_ variable
  volumes:
    - ${MODEL_CACHE:-models}:/cache/huggingface
    - triton:/cache/triton

x-environment: &environment
  BATON_REDIS_URL: ${BATON_REDIS_URL:?name the Redis that all hosts share}
  BATON_CLUSTER_SECRET: ${BATON_CLUSTER_SECRET:?give all hosts the same secret}
  BATON_HOST: ${HOST_ADDRESS:?name the address at which the other hosts reach this one}
  BATON_NAMESPACE:
  BATON_MAX_MODEL_LEN:
  BATON_QUANTIZATION:
  HF_TOKEN:

x-worker: &worker
  <<: *baton
  pid: host # with ipc, for CUDA IPC between this host's workers
  ipc: host
  devices: [/dev/infiniband]
  ulimits: { memlock: -1 } # the whole KV pool is registered
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }
  healthcheck:
    test: [CMD-SHELL, 'python -m baton.services.probe "tcp://$$BATON_HOST:$$BATON_PORT"']
    interval: 5s
    timeout: 15s
    start_period: 30m

x-model: &model ${MODEL:?name the model}

services:
  gateway:
    <<: *baton
    command: [gateway, *model, --host, 0.0.0.0]
    environment:
      <<: *environment
      BATON_API_KEY: ${BATON_API_KEY:?the gateway listens on every address, so give it a key}
      BATON_ADMIN_KEY:

  decode:
    <<: *worker
    command: [decode, *model, --require-rdma]
    environment:
      <<: *environment
      BATON_PORT: 7000
      BATON_TENSOR_PARALLEL_SIZE: ${DECODE_TP:-4}
      BATON_GPUS: ${DECODE_GPUS:-0,1,2,3}
      BATON_NICS: ${DECODE_NICS:-}

  prefill:
    <<: *worker
    command: [prefill, *model, --require-rdma]
    environment:
      <<: *environment
      BATON_PORT: 7010
      BATON_TENSOR_PARALLEL_SIZE: ${PREFILL_TP:-2}
      BATON_GPUS: ${PREFILL_GPUS:-4,5}
      BATON_NICS: ${PREFILL_NICS:-}

  prefill-b:
    <<: *worker
    command: [prefill, *model, --require-rdma]
    environment:
      <<: *environment
      BATON_PORT: 7020
      BATON_TENSOR_PARALLEL_SIZE: ${PREFILL_TP:-2}
      BATON_GPUS: ${PREFILL_B_GPUS:-6,7}
      BATON_NICS: ${PREFILL_B_NICS:-}

volumes:
  models:
  triton:
