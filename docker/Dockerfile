# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t baton:cpu .
#   docker build -f docker/Dockerfile --target cuda -t baton:cuda .

FROM python:3.11-slim-bookworm AS slim
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore


# The CPU kernels are compiled for every instruction set, and a worker picks one when it starts.
FROM slim AS wheel
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source


FROM slim AS base
# A new volume takes the owner of the folder that it covers.
RUN useradd --uid 10001 --user-group --create-home baton && install -d -o baton -g baton /cache /weights
VOLUME /cache
ENV HF_HOME=/cache/huggingface BATON_WEIGHTS_DIR=/weights PYTHONUNBUFFERED=1
# By default it goes by the host's name, which each new container changes.
ENV BATON_STATE_STORE=file:///weights/state
COPY constraints.txt /constraints.txt
WORKDIR /home/baton
EXPOSE 30000
ENTRYPOINT ["baton"]
CMD ["--help"]


# torch's wheels bring the CUDA libraries, and the container toolkit brings the driver's.
FROM base AS cuda
# Triton compiles its launchers at run time.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
ARG TORCH_BUILD=cu130
RUN pip install --constraint /constraints.txt --index-url https://download.pytorch.org/whl/$TORCH_BUILD torch
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --constraint /constraints.txt "$(echo /wheels/*.whl)[cuda,nixl,otel,redis]"
# Some Kubernetes device plugins put the driver's libraries in /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64 TRITON_CACHE_DIR=/cache/triton
USER 10001:10001


FROM base AS cpu
# PyPI's torch is the CUDA build, with gigabytes of libraries.
RUN pip install --constraint /constraints.txt --index-url https://download.pytorch.org/whl/cpu torch
# xgrammar asks for triton, which only a GPU needs.
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --constraint /constraints.txt "$(echo /wheels/*.whl)[otel,redis]" \
    && pip uninstall --yes triton
USER 10001:10001
