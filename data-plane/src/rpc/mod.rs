//! The gRPC services by which other nodes reach the workers that run on this one.

mod changes;
mod connect;

use tonic::Status;

pub(crate) use changes::ChangesService;
pub(crate) use connect::ConnectService;

fn not_here() -> Status {
    Status::failed_precondition("that worker does not run on this node")
}
