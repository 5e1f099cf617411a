# docker compose -f compose.yaml -f deploy/compose.balancer.yaml up --build
# HAProxy holds the port, so that gateways can come and go under load. See docs/deploying.md.

services:
  gateway:
    ports: !reset []

  balancer:
    image: ${HAPROXY_IMAGE:-haproxy:3.0-alpine}
    restart: unless-stopped
    command: [haproxy, -f, /haproxy.cfg]
    configs: [haproxy.cfg]
    ports:
      - ${PUBLISH:-127.0.0.1:8000}:8000

configs:
  haproxy.cfg:
    content: |
      global
        maxconn 8192

      resolvers docker
        parse-resolv-conf

      listen gateways
        mode http
        bind :8000
        timeout connect 1s
        timeout http-request 10s
        timeout http-keep-alive 10m
        timeout client 10m
        timeout server 1h
        option abortonclose
        option http-no-delay
        option httpchk GET /ready
        # A gateway that has left, or leaves before it has read the request, is passed over.
        option http-server-close
        option redispatch 1
        retry-on conn-failure empty-response
        server-template gateway 8 gateway:8000 check inter 500ms resolvers docker init-addr none
