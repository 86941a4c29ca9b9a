//! Which process dialled a loopback connection. All have one address, so Linux is asked, as by `ss`.

use std::fs;
use std::io::Read;
use std::net::SocketAddr;
use std::path::PathBuf;

use socket2::{Socket, Type};
use tokio::net::TcpStream;

// From sock_diag(7).
const AF_NETLINK: i32 = 16;
const NETLINK_SOCK_DIAG: i32 = 4;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const IPV4_AND_TCP: [u8; 4] = [2, 6, 0, 0];
const REQUEST_BYTES: u32 = 72;
const INODE_AT: usize = 84;

/// The caller's socket, as a link in `/proc` names it.
pub(super) struct Caller(PathBuf);

impl Caller {
    /// `None` if the connection is no more.
    pub(super) fn of(accepted: &TcpStream) -> Option<Self> {
        let (SocketAddr::V4(from), SocketAddr::V4(to)) =
            (accepted.peer_addr().ok()?, accepted.local_addr().ok()?)
        else {
            panic!("a site's addresses are IPv4");
        };
        let (any_state, any_interface, any_cookie) = ([0xff; 4], [0; 4], [0xff; 8]);
        let request = [
            &REQUEST_BYTES.to_ne_bytes()[..],
            &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
            &NLM_F_REQUEST.to_ne_bytes(),
            &[0; 8],
            &IPV4_AND_TCP,
            &any_state,
            &from.port().to_be_bytes(),
            &to.port().to_be_bytes(),
            &from.ip().octets(),
            &[0; 12],
            &to.ip().octets(),
            &[0; 12],
            &any_interface,
            &any_cookie,
        ];
        let mut kernel =
            Socket::new(AF_NETLINK.into(), Type::DGRAM, Some(NETLINK_SOCK_DIAG.into())).unwrap();
        kernel.send(&request.concat()).unwrap();
        let mut answer = [0; 1024];
        let length = kernel.read(&mut answer).unwrap();
        let is_found = answer[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes();
        let inode = answer[..length].get(INODE_AT..)?.first_chunk().filter(|_| is_found)?;
        Some(Self(format!("socket:[{}]", u32::from_ne_bytes(*inode)).into()))
    }

    pub(super) fn is(&self, process_id: u32) -> bool {
        let mut open =
            fs::read_dir(format!("/proc/{process_id}/fd")).into_iter().flatten().flatten();
        open.any(|descriptor| fs::read_link(descriptor.path()).is_ok_and(|link| link == self.0))
    }
}
