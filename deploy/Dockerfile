# From the repository's root: docker build -f deploy/Dockerfile -t disagg .
FROM python:3.11-slim-bookworm

# Triton compiles a small launcher with gcc, KubeRay's probes use wget, and UCX opens the RDMA
# libraries if they are there.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev wget ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/disagg
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY disagg disagg
COPY router router
COPY workers workers
COPY transceiver transceiver
COPY deploy deploy
# KubeRay and `ray up` need Ray's default extra.
RUN pip install --no-cache-dir -c constraints.txt '.[mistral]' 'ray[default]'

ENV RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0 HF_HUB_DISABLE_TELEMETRY=1
EXPOSE 8000
# Give the container DISAGG_API_KEY and, to scale or upgrade it, DISAGG_ADMIN_KEY.
CMD ["disagg", "serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0"]
