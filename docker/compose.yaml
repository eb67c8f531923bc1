# A server and two trainers on a network of their own. No port is published.
name: lazydata

x-common: &common
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args: [TORCH_INDEX]
  environment:
    LAZYDATA_TOKEN: ${LAZYDATA_TOKEN:?set it to a long random string}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  server:
    <<: *common
    volumes: ["ledger:/ledger"]
    restart: unless-stopped

  trainer:
    <<: *common
    command: [python, train.py, "grpc://server:8815", --steps=200]
    deploy: {replicas: 2}
    depends_on:
      server: {condition: service_healthy}
    healthcheck: {disable: true}  # The image's check is the server's.

volumes:
  ledger:
