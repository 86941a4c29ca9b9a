//! Belfry's gRPC services, generated from `belfry/v1/*.proto`.
//!
//! Adjacent releases run side by side: add fields and methods, and never reuse a number.

tonic::include_proto!("belfry.v1");
