# docker compose -f compose.yaml -f compose.gpu.yaml up --build
# Both workers use card 0 unless told otherwise, so their shares add up to less than 1.

services:
  gateway:
    image: baton-serve:cuda
    build:
      context: .
      args: { TORCH: cuda }

  prefill:
    image: baton-serve:cuda
    environment:
      BATON_DEVICE: cuda
      BATON_GPU_MEMORY_UTILIZATION: ${PREFILL_SHARE:-0.35}
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["${PREFILL_GPU:-0}"], capabilities: [gpu] }

  decode:
    image: baton-serve:cuda
    environment:
      BATON_DEVICE: cuda
      BATON_GPU_MEMORY_UTILIZATION: ${DECODE_SHARE:-0.55}
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["${DECODE_GPU:-0}"], capabilities: [gpu] }
