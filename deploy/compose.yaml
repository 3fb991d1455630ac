# Two replicas, PostgreSQL and a balancer on 127.0.0.1:7461. See docs/deploy.md.
name: sandlot

x-replica: &replica
  build: {context: .., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  stop_grace_period: 330s  # replicas.drain_seconds, and time to stop
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    postgres: {condition: service_healthy}

x-environment: &environment
  SANDLOT_STORE: postgresql://sandlot@postgres/sandlot
  PGPASSWORD: &password ${POSTGRES_PASSWORD:?make one with openssl rand -hex 32}
  SANDLOT_TOKEN: ${SANDLOT_TOKEN:?make one with openssl rand -hex 32}
  SANDLOT_SECRETS_KEY: ${SANDLOT_SECRETS_KEY:?make one with openssl rand -hex 32}
  ANTHROPIC_API_KEY:
  OPENAI_API_KEY:

services:
  replica-1:
    <<: *replica
    environment: {<<: *environment, SANDLOT_ADVERTISE: "replica-1:7460"}
    volumes: ["replica-1:/var/lib/sandlot", "workspaces:/workspaces"]

  replica-2:
    <<: *replica
    environment: {<<: *environment, SANDLOT_ADVERTISE: "replica-2:7460"}
    volumes: ["replica-2:/var/lib/sandlot", "workspaces:/workspaces"]

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment: {POSTGRES_USER: sandlot, POSTGRES_PASSWORD: *password}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, sandlot]
      interval: 2s
      retries: 30

  balancer:
    image: envoyproxy/envoy:v1.40-latest
    restart: unless-stopped
    volumes: ["./compose/envoy.yaml:/etc/envoy/envoy.yaml:ro"]
    ports: ["127.0.0.1:7461:7461"]
    depends_on: [replica-1, replica-2]

volumes:
  replica-1:
  replica-2:
  workspaces:  # a session whose cwd is in here keeps its files when it moves
  postgres:
