# The base has nvcc, which FlashInfer compiles with. Its CUDA release is the one that the torch in
# constraints.txt is built for. For CPUs: --build-arg BASE=ubuntu:24.04 --build-arg EXTRAS=otel
ARG BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04
FROM ${BASE}

# Triton and FlashInfer need the compiler and Python's headers at run time.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/splitserve \
    && groupadd --gid 10001 splitserve \
    && useradd --uid 10001 --gid 10001 --create-home splitserve
ENV PATH=/opt/splitserve/bin:$PATH

ARG EXTRAS=cuda,otel
ARG PIP_EXTRA_INDEX_URL
RUN --mount=type=bind,target=/source,rw --mount=type=cache,target=/root/.cache/pip \
    pip install --constraint /source/constraints.txt "/source[${EXTRAS}]"

# FlashInfer's attention is compiled here, so that no pod has to. Every architecture, and every
# variant of a model, makes that slower: docs/kubernetes.md says how to build fewer.
ARG GPU_ARCHITECTURES="8.0 9.0 10.0 12.0"
ARG FLASHINFER_VARIANTS=""
RUN case ",${EXTRAS}," in *,cuda,*) \
        python -m splitserve.kernels.gpu.flashinfer_build \
            --architectures ${GPU_ARCHITECTURES} ${FLASHINFER_VARIANTS} \
        && rm -rf /root/.cache/flashinfer ;; \
    esac

# torch asks for the user's name, which an id assigned by the platform lacks.
ENV USER=splitserve PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /home/splitserve
EXPOSE 30000 30001
ENTRYPOINT ["splitserve"]
CMD ["--help"]
