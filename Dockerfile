FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY app app
COPY templates templates
COPY static static
COPY migrations migrations
RUN python -m venv /opt/stepwatch && /opt/stepwatch/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.12-slim
COPY --from=build /opt/stepwatch /opt/stepwatch
RUN useradd --system --uid 10001 stepwatch && install -d -o stepwatch /data
ENV PATH=/opt/stepwatch/bin:$PATH STEPWATCH_DB=/data/stepwatch.db
USER stepwatch
WORKDIR /data
VOLUME /data
EXPOSE 7837
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:7837/healthz', timeout=4)"]
ENTRYPOINT ["stepwatch"]
CMD ["serve", "--host", "0.0.0.0"]
