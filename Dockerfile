# docker build --tag belfry .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN packaging/build tree /out

FROM debian:bookworm-slim
# Supabase's health check needs curl, and a jwt_jwks_url the certificates. Group 0 is for platforms
# that choose the user themselves.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 65532 -g 0 -m 0770 /var/lib/belfry
COPY --from=build /out /usr/local
USER 65532:65532
WORKDIR /var/lib/belfry
ENV BELFRY_DATA_DIR=/var/lib/belfry
EXPOSE 4000
ENTRYPOINT ["belfry"]
CMD ["standalone"]
