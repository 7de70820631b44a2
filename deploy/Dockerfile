# The image of the supervisor's and the agents' pods. From the repository's root:
#     docker build -f deploy/Dockerfile -t REGISTRY/nightrun:TAG .
# PyTorch's wheels carry CUDA and NCCL, and the node's container runtime supplies the driver.
FROM python:3.12-slim

# Triton, behind torch.compile and fused attention, builds its launchers with a C compiler.
# NCCL loads libibverbs and its drivers for InfiniBand and RoCE, and falls back on TCP without them.
# `nightrun eval --run-code` needs bubblewrap, and a pod that may make user namespaces.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap g++ libibverbs1 ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=alerts,gpu,kubernetes,lora,mlflow,prometheus,s3,sentencepiece,tensorboard,wandb
COPY . /opt/nightrun
RUN pip install --no-cache-dir --constraint /opt/nightrun/constraints.txt "/opt/nightrun[${EXTRAS}]"

RUN useradd --create-home --uid 1000 nightrun
# A number, so that the kubelet can check `runAsNonRoot`.
USER 1000
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT ["nightrun"]
