# A cluster of three schedulers on one machine. docs/installing.md says how to start it.
name: drover

x-scheduler: &scheduler
  build: .
  init: true
  restart: unless-stopped
  depends_on:
    postgres: {condition: service_healthy}
    zookeeper: {condition: service_started}

x-environment: &environment
  DROVER_DATABASE: postgres://drover@postgres/drover
  PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
  DROVER_ZOOKEEPER: zookeeper:2181
  DROVER_KEY_FILE: /keys/master.key

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: drover
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=localhost, --username=drover]
      interval: 2s
      retries: 30

  zookeeper:
    image: zookeeper:3.8
    restart: unless-stopped

  scheduler-1:
    <<: *scheduler
    environment:
      <<: *environment
      DROVER_ADVERTISE: ${DROVER_HOSTNAME:-localhost}:8421
      DROVER_PUBLIC_URL: https://${DROVER_HOSTNAME:-localhost}:8420
      DROVER_PEER_ADDRESS: scheduler-1:8421
    ports: ["8420:8420", "8421:8421"]
    volumes: ["scheduler-1:/data", "keys:/keys"]

  scheduler-2:
    <<: *scheduler
    environment:
      <<: *environment
      DROVER_ADVERTISE: ${DROVER_HOSTNAME:-localhost}:8431
      DROVER_PUBLIC_URL: https://${DROVER_HOSTNAME:-localhost}:8430
      DROVER_PEER_ADDRESS: scheduler-2:8421
    ports: ["8430:8420", "8431:8421"]
    volumes: ["scheduler-2:/data", "keys:/keys"]
    # So that the first makes the key file and admin.token.
    depends_on:
      scheduler-1: {condition: service_healthy}

  scheduler-3:
    <<: *scheduler
    environment:
      <<: *environment
      DROVER_ADVERTISE: ${DROVER_HOSTNAME:-localhost}:8441
      DROVER_PUBLIC_URL: https://${DROVER_HOSTNAME:-localhost}:8440
      DROVER_PEER_ADDRESS: scheduler-3:8421
    ports: ["8440:8420", "8441:8421"]
    volumes: ["scheduler-3:/data", "keys:/keys"]
    # So that the first makes the key file and admin.token.
    depends_on:
      scheduler-1: {condition: service_healthy}

volumes:
  postgres:
  keys:
  scheduler-1:
  scheduler-2:
  scheduler-3:
