//! A TCP proxy before a Postgres, which can be cut, be led to another, or leave its replication connections hanging.

use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

pub struct Relay {
    /// On the address of its Postgres.
    pub port: u16,
    back: watch::Sender<SocketAddr>,
    is_cut: watch::Sender<bool>,
    freezes: watch::Sender<()>,
    _task: JoinSet<()>,
}

impl Relay {
    pub async fn start(back: SocketAddr) -> Self {
        let listener = TcpListener::bind((back.ip(), 0)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let (is_cut, freezes) = (watch::Sender::new(false), watch::Sender::new(()));
        let switches = (is_cut.clone(), freezes.clone());
        let (back, target) = watch::channel(back);
        let accepting = async move {
            let mut connections = JoinSet::new();
            while let Ok((caller, _)) = listener.accept().await {
                let (mut is_cut, freezes) = (switches.0.subscribe(), switches.1.subscribe());
                let back = *target.borrow();
                connections.spawn(async move {
                    tokio::select! {
                        biased;
                        _ = is_cut.wait_for(|&is_cut| is_cut) => {}
                        _ = carry(caller, back, freezes) => {}
                    }
                });
            }
        };
        Self { port, back, is_cut, freezes, _task: JoinSet::from_iter([accepting]) }
    }

    /// As a change in DNS does: the connections that are open stay where they are.
    pub fn lead_to(&self, back: SocketAddr) {
        self.back.send_replace(back);
    }

    /// While it is cut, it breaks every connection.
    pub fn set_cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
    }

    /// The replication connections of this moment stay open, and never carry another byte.
    pub fn freeze_readers(&self) {
        self.freezes.send_replace(());
    }
}

async fn carry(
    mut caller: TcpStream,
    back: SocketAddr,
    mut freezes: watch::Receiver<()>,
) -> std::io::Result<()> {
    let mut callee = TcpStream::connect(back).await?;
    caller.set_nodelay(true)?;
    callee.set_nodelay(true)?;
    let length = caller.read_u32().await?;
    let mut startup = vec![0; length as usize - size_of::<u32>()];
    caller.read_exact(&mut startup).await?;
    callee.write_all(&[&length.to_be_bytes()[..], &startup].concat()).await?;
    let is_reader = startup.split(|&byte| byte == 0).any(|word| word == b"replication");
    tokio::select! {
        biased;
        _ = freezes.changed(), if is_reader => std::future::pending().await,
        copied = copy_bidirectional(&mut caller, &mut callee) => copied.map(drop),
    }
}
