# Redis, a gateway, a prefill worker and a decode worker, on CPU. See docs/running.md.

x-baton: &baton
  image: baton-serve:cpu
  pull_policy: never # the gateway's build makes it
  init: true
  restart: unless-stopped
  stop_grace_period: 45s # a drain takes up to 30
  depends_on:
    redis: { condition: service_healthy }
  env_file:
    - { path: .env, required: false } # any BATON_ variable
  environment:
    BATON_REDIS_URL: redis://redis:6379
    BATON_REDIS_PASSWORD_FILE: /redis/password
    BATON_THREADS: ${BATON_THREADS:-2} # no container knows how many others share its cores
    BATON_CLUSTER_SECRET_FILE: /secret/cluster # the first service to start makes it
    BATON_CLUSTER_SECRET:
    BATON_ENCRYPT_KV: ${BATON_ENCRYPT_KV:-false} # this network never leaves the host
    BATON_ALLOWED_HOSTS: ${BATON_ALLOWED_HOSTS:-gateway,balancer,host.docker.internal}
    BATON_API_KEY:
    VLLM_API_KEY:
    BATON_ADMIN_KEY:
    HF_TOKEN:
    HF_HUB_OFFLINE:
  volumes:
    - ${MODEL_CACHE:-models}:/cache/huggingface
    - triton:/cache/triton
    - secret:/secret
    - redis:/redis:ro

x-model: &model ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}

x-worker: &worker
  <<: *baton
  healthcheck:
    test: [CMD, python, -m, baton.services.probe, "tcp://127.0.0.1:7000"]
    interval: 5s
    timeout: 15s
    start_period: 30m # the first start downloads the model

services:
  redis:
    image: ${REDIS_IMAGE:-redis:7-alpine}
    # The first start makes a password. It goes in on stdin, as anyone can read a command line.
    # Where the image has docker-entrypoint.sh, that drops root.
    command:
      - sh
      - -ec
      - |
        test -s /redis/password || od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >/redis/password
        exec $$(command -v docker-entrypoint.sh) redis-server - --save '300 1' --dir /data <<END
        stop-writes-on-bgsave-error no
        requirepass "$$(cat /redis/password)"
        END
    volumes:
      - redis:/redis
      - store:/data # clients' stored responses, files and batches
    restart: unless-stopped
    stop_grace_period: 60s # for its last snapshot
    healthcheck:
      test: [CMD-SHELL, 'REDISCLI_AUTH=$$(cat /redis/password) redis-cli ping | grep -q PONG']
      interval: 2s

  gateway:
    <<: *baton
    build: .
    command: [gateway, *model, --port, "8000"]
    ports:
      - ${PUBLISH:-127.0.0.1:8000}:8000

  prefill:
    <<: *worker
    command: [prefill, *model, --port, "7000"]

  decode:
    <<: *worker
    command: [decode, *model, --port, "7000"]

volumes:
  models:
  redis:
  secret:
  store:
  triton:
