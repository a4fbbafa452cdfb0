# The two bases need the same C library. The builder needs Rust 1.95 or newer.
ARG BUILD_BASE=rust:1.95-bookworm
ARG RUNTIME_BASE=debian:bookworm-slim

# Everything but berth itself. Dockerfile.packed starts from here too.
FROM ${RUNTIME_BASE} AS runtime
RUN test -e /etc/ssl/certs/ca-certificates.crt || { \
      apt-get update && apt-get install --yes --no-install-recommends ca-certificates && \
      rm -rf /var/lib/apt/lists/*; }
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true \
      com.amazonaws.sagemaker.capabilities.multi-models=true
ENV BERTH_HOST=0.0.0.0
# libtorch's idle threads would spin for milliseconds, on cores that other work waits for.
ENV GOMP_SPINCOUNT=10000
EXPOSE 8080
# There is no USER, because SageMaker expects root. Any numeric user works.
ENTRYPOINT ["/usr/local/bin/berth"]
CMD ["serve", "--example-if-empty"]

FROM ${BUILD_BASE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make python3 python3-pip
WORKDIR /src
ENV CACHE=/cache FLAVOUR=cpu
COPY Makefile ./
COPY scripts scripts
RUN make libtorch onnxruntime
COPY . .
RUN make build && \
    scripts/pack.sh target/release/berth /cache/libtorch-*/torch /cache/onnxruntime-* /packed && \
    rm -rf target

FROM runtime AS cpu
COPY --from=build /packed /usr/local
