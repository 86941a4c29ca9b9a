//! A TCP proxy that can be cut, to keep nodes from reaching the one behind it.

use std::net::SocketAddr;

use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

pub(super) struct Proxy {
    is_cut: watch::Sender<bool>,
    _task: JoinSet<()>,
}

impl Proxy {
    pub(super) async fn start(front: SocketAddr, back: SocketAddr) -> Self {
        let listener = TcpListener::bind(front).await.unwrap();
        let (is_cut, watcher) = watch::channel(false);
        let accepting = async move {
            let mut connections = JoinSet::new();
            while let Ok((caller, _)) = listener.accept().await {
                connections.spawn(carry(caller, back, watcher.clone()));
            }
        };
        Self { is_cut, _task: JoinSet::from_iter([accepting]) }
    }

    /// While it is cut, it breaks every connection, and what was in flight is lost.
    pub(super) fn set_cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
    }
}

async fn carry(mut caller: TcpStream, back: SocketAddr, mut is_cut: watch::Receiver<bool>) {
    let copying = async {
        let mut callee = TcpStream::connect(back).await?;
        caller.set_nodelay(true)?;
        callee.set_nodelay(true)?;
        copy_bidirectional(&mut caller, &mut callee).await
    };
    tokio::select! {
        biased;
        _ = is_cut.wait_for(|&is_cut| is_cut) => {}
        _ = copying => {}
    }
}
