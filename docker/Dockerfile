# Build from the repository's root. docs/docker.md has the commands.
FROM python:3.11-slim AS packages
# The index URL that PyTorch's install page gives for Linux, pip and CPU. Pip's default index has the CUDA build.
ARG TORCH_INDEX
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
RUN python -m venv /opt/venv
RUN pip install "torch>=2.6,<3" --index-url "${TORCH_INDEX:?set it to the CPU index URL on the PyTorch install page}"
COPY pyproject.toml README.md /src/
COPY lazydata /src/lazydata
RUN pip install /src

FROM python:3.11-slim
# Numba keys its cache by CPU, so kernels made for the builder's own would be compiled again on most other hosts.
ARG CPU=generic
ENV PATH=/opt/venv/bin:$PATH NUMBA_CACHE_DIR=/var/cache/lazydata NUMBA_CPU_NAME=$CPU NUMBA_CPU_FEATURES=""
ENV PYTHONUNBUFFERED=1 HF_HUB_DISABLE_TELEMETRY=1
# Numba ignores a cache that it cannot write to, even if nothing is missing from it.
RUN useradd --uid 10001 --create-home lazydata && install -d -o lazydata /var/cache/lazydata /ledger
COPY --from=packages /opt/venv /opt/venv
COPY docker/compile_kernels.py docker/train.py docker/recipe.yaml lazydata/cli/sample.jsonl /app/
WORKDIR /app
USER 10001
RUN python compile_kernels.py
VOLUME /ledger
EXPOSE 8815 8816
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s \
    CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8816/healthz')"]
CMD ["lazydata", "serve", "recipe.yaml", "--host=0.0.0.0", "--port=8815", "--http-port=8816", "--ledger=/ledger/run.ledger", "--lanes=4"]
