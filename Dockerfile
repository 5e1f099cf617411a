# Any Debian-like image with Python 3.11 or newer and its headers will do.
ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}

# cpu or cuda. Triton builds its launchers with a C compiler when a GPU worker starts.
ARG TORCH=cpu
RUN if [ "$TORCH" = cuda ]; then \
        apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
        && rm -rf /var/lib/apt/lists/*; \
    fi
RUN python3 -m venv /opt/baton \
    && useradd --create-home --uid 1000 baton \
    && install -d -o baton -g baton /cache/huggingface /cache/triton /secret
ENV PATH=/opt/baton/bin:$PATH PIP_NO_CACHE_DIR=1

# The dependencies get a layer of their own, which a change to the source leaves alone.
ARG TORCH_CPU_INDEX
COPY pyproject.toml constraints.txt /src/
COPY deploy/install.sh /src/deploy/
RUN cd /src \
    && python -c "import tomllib; \
print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > requirements.txt \
    && sh deploy/install.sh "$TORCH" python --requirement requirements.txt
COPY . /src
# Such as rdma.
ARG EXTRAS
RUN pip install --constraint /src/constraints.txt "/src${EXTRAS:+[$EXTRAS]}"

USER 1000
WORKDIR /home/baton
# Inside a container loopback reaches nobody; what is published is decided outside.
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton BATON_HOST=0.0.0.0
EXPOSE 8000
# The gateway's check. compose.yaml has the workers'.
HEALTHCHECK --interval=5s --timeout=15s --start-period=30m \
    CMD ["python", "-m", "baton.services.probe", "http://127.0.0.1:8000/ready"]
ENTRYPOINT ["baton"]
CMD ["--help"]
