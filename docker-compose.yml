services:
  stepwatch:
    build: .
    ports:
      - "${STEPWATCH_PORT:-7837}:7837"
    environment:
      STEPWATCH_DB: postgresql://stepwatch@postgres/stepwatch
      PGPASSWORD: ${POSTGRES_PASSWORD:-stepwatch}
      STEPWATCH_TOKEN: ${STEPWATCH_TOKEN:?set STEPWATCH_TOKEN to a long random secret}
      STEPWATCH_INGEST_TOKEN: ${STEPWATCH_INGEST_TOKEN:-}
      STEPWATCH_READ_TOKEN: ${STEPWATCH_READ_TOKEN:-}
      STEPWATCH_WEBHOOK_URL: ${STEPWATCH_WEBHOOK_URL:-}
    command: ["serve", "--host", "0.0.0.0", "--public-url", "${STEPWATCH_PUBLIC_URL:-}"]
    depends_on:
      postgres:
        condition: service_healthy
    healthcheck:
      test: ["CMD", "python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:7837/healthz', timeout=4)"]
      interval: 10s
      timeout: 5s
      start_period: 30s
    stop_grace_period: 30s
    restart: unless-stopped

  # Its port is not published: only the server can reach it.
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: stepwatch
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-stepwatch}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, which the image's temporary first server does not offer.
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "stepwatch"]
      interval: 5s
      timeout: 5s
      retries: 12
    restart: unless-stopped

volumes:
  database:
