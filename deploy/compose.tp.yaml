# docker compose -f compose.yaml -f deploy/compose.tp.yaml up --build
# On CPU: two prefill ranks hand over to one decode rank, through shared memory.

x-worker: &worker
  pid: service:namespaces # workers open each other's memory through /proc
  init: false

services:
  # Holds what the workers share, so that any of them can restart.
  namespaces:
    image: baton-serve:cpu
    pull_policy: never
    init: true
    restart: unless-stopped
    entrypoint: [sleep, infinity]
    healthcheck: { test: [CMD, "true"], interval: 5s }
    network_mode: none

  prefill:
    <<: *worker
    environment:
      BATON_TENSOR_PARALLEL_SIZE: ${PREFILL_TP:-2}

  decode:
    <<: *worker
    environment:
      BATON_TENSOR_PARALLEL_SIZE: ${DECODE_TP:-1}
