//! Belfry's gRPC services, generated from `belfry/v1/*.proto`.
//!
//! Adjacent releases run side by side: add fields and methods, and never reuse a number.
#![expect(clippy::large_enum_variant, reason = "generated, and moved a few times a second")]

tonic::include_proto!("belfry.v1");
