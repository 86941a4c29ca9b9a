//! What a server needs of its operating system: ports, descriptors and signals.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, bail};
use belfry_shared::http::reserved_files;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};

/// Connections that may wait to be accepted. The default of 128 drops a crowd that reconnects.
const BACKLOG: u32 = 4096;

/// Room for this many descriptors takes 2 MB of the kernel's memory.
const PREPARED_FILES: u64 = 256 * 1024;

/// An address that is ours, and refuses connections until it listens.
pub(super) struct Reserved {
    socket: TcpSocket,
    complaint: String,
}

/// `flag` is the one to change if the address cannot be had.
pub(super) fn reserve(address: SocketAddr, flag: &str) -> anyhow::Result<Reserved> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        if address.is_ipv6() {
            socket2::SockRef::from(&socket).set_only_v6(false)?;
        }
        socket.set_reuseaddr(true)?;
        socket.bind(address).map(|()| socket)
    };
    let complaint = format!("cannot listen on {address} ({flag})");
    Ok(Reserved { socket: bind().context(complaint.clone())?, complaint })
}

impl Reserved {
    pub(super) fn address(&self) -> std::io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    pub(super) fn listen(self) -> anyhow::Result<TcpListener> {
        self.socket.listen(BACKLOG).context(self.complaint)
    }
}

pub(super) fn listen(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    reserve(address, flag)?.listen()
}

/// Of both families, unless the kernel has no IPv6.
pub(super) fn every_address() -> IpAddr {
    match TcpSocket::new_v6() {
        Ok(_) => Ipv6Addr::UNSPECIFIED.into(),
        Err(_) => Ipv4Addr::UNSPECIFIED.into(),
    }
}

/// Each socket is a descriptor, and the usual soft limit is 1,024. Sets it to `wanted`, or else to
/// the hard limit, and returns it.
pub(super) fn set_open_file_limit(wanted: Option<u64>) -> anyhow::Result<u64> {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let outcome = setrlimit(Resource::Nofile, Rlimit { current: wanted.or(maximum), maximum });
    match (outcome, wanted) {
        (Ok(()), _) => {}
        (Err(error), None) => tracing::debug!(%error, "cannot raise the open-file limit"),
        (Err(_), Some(wanted)) => bail!(
            "RLIMIT_NOFILE is {wanted}, above what the system allows{}; lower or unset it",
            maximum.map(|maximum| format!(", {maximum}")).unwrap_or_default()
        ),
    }
    let open_files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    // Linux doubles its table of descriptors as needed, and each time stalls `accept` for about 10 ms.
    let highest = open_files.min(PREPARED_FILES).saturating_sub(1);
    drop(rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), highest as i32));
    Ok(open_files)
}

pub(super) fn log_capacity(open_files: u64) {
    let connections = open_files - reserved_files(open_files as usize) as u64;
    tracing::info!(open_files, "the open-file limit allows about {connections} connections");
}

/// Listens from the moment it is called, so that no signal is missed while the server starts.
pub(super) fn termination() -> anyhow::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping");
    })
}
