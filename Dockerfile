# The scheduler, with the agents that it serves to new hosts. docs/installing.md says how to run it.
FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo xtask dist && mkdir /drover && tar -xzf target/dist/drover-[0-9]*.tar.gz --strip-components=1 -C /drover

FROM debian:bookworm-slim
# Python runs the Processors and Taskers of Python modules. Add Java or .NET if yours need them.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system --uid 10001 --user-group --home-dir /data drover \
    && install -d -o drover -g drover -m 700 /data /keys
COPY --from=build /drover/drover /drover/drover-agent /drover/drover-agent.exe /usr/local/bin/
USER 10001
ENV DROVER_DATA=/data DROVER_LISTEN=0.0.0.0:8420
VOLUME /data
EXPOSE 8420 8421
HEALTHCHECK --interval=10s CMD ["curl", "-fsk", "https://localhost:8420/readyz"]
ENTRYPOINT ["drover"]
CMD ["server"]
