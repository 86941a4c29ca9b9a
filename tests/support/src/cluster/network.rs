//! The network between a cluster's parties: a TCP proxy before each, which can be cut by caller.

use std::collections::HashMap;
use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::caller::Caller;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Party {
    Member(u16),
    Node(&'static str),
    Database,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cut {
    pub from: Vec<Party>,
    pub to: Vec<Party>,
    pub is_one_way: bool,
    pub manner: Manner,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Manner {
    /// As by a firewall that rejects: connections dialled this way break, and lose what is in flight.
    Break,
    /// As by lost packets: bytes that go this way wait for the heal, whoever dialled.
    Hold,
    /// As by a NAT that restarts: connections dialled this way stay open and mute, even after the heal.
    Forget,
}

impl Cut {
    pub fn bars(&self, from: Party, to: Party) -> bool {
        let leads = |from, to| self.from.contains(&from) && self.to.contains(&to);
        leads(from, to) || !self.is_one_way && leads(to, from)
    }
}

#[derive(Default)]
pub struct Network {
    state: Arc<State>,
    proxies: JoinSet<()>,
}

#[derive(Default)]
struct State {
    cuts: watch::Sender<Vec<Cut>>,
    process_ids: watch::Sender<HashMap<Party, u32>>,
    /// Where each party listens.
    backs: watch::Sender<HashMap<Party, SocketAddr>>,
}

impl Network {
    /// Those who dial `front` reach `party`, which listens at `back`.
    pub async fn add_proxy(&mut self, party: Party, front: SocketAddr, back: SocketAddr) {
        let (listener, state) = (TcpListener::bind(front).await.unwrap(), self.state.clone());
        self.lead(party, back);
        self.proxies.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((dialled, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                let back = state.backs.borrow()[&party];
                connections.spawn(state.clone().carry(dialled, party, back));
            }
        });
    }

    /// The connections that are open stay where they are.
    pub fn lead(&self, party: Party, back: SocketAddr) {
        self.state.backs.send_modify(|backs| _ = backs.insert(party, back));
    }

    pub fn cut(&self, cut: Cut) {
        self.state.cuts.send_modify(|cuts| cuts.push(cut));
    }

    pub fn mend(&self, cut: &Cut) {
        self.state.cuts.send_modify(|cuts| {
            cuts.remove(cuts.iter().position(|made| made == cut).unwrap());
        });
    }

    pub(super) fn admit(&self, party: Party, process_id: u32) {
        self.state.process_ids.send_modify(|ids| _ = ids.insert(party, process_id));
    }
}

impl State {
    async fn carry(
        self: Arc<Self>,
        mut dialled: TcpStream,
        callee: Party,
        back: SocketAddr,
    ) -> io::Result<()> {
        let Some(caller) = self.caller_of(&dialled) else { return Ok(()) };
        let copying = async {
            self.until(false, Manner::Hold, caller, callee).await;
            let mut onward = TcpStream::connect(back).await?;
            dialled.set_nodelay(true)?;
            onward.set_nodelay(true)?;
            let ((from_caller, to_caller), (from_callee, to_callee)) =
                (dialled.split(), onward.split());
            tokio::select! {
                copied = self.copy((caller, from_caller), (callee, to_callee)) => copied,
                copied = self.copy((callee, from_callee), (caller, to_caller)) => copied,
            }
        };
        tokio::pin!(copying);
        tokio::select! {
            biased;
            () = self.until(true, Manner::Break, caller, callee) => Ok(()),
            () = self.until(true, Manner::Forget, caller, callee) => pending().await,
            copied = &mut copying => copied,
        }
    }

    /// `None` if it has hung up already.
    fn caller_of(&self, dialled: &TcpStream) -> Option<Party> {
        let caller = Caller::of(dialled)?;
        self.process_ids.borrow().iter().find(|(_, id)| caller.is(**id)).map(|(party, _)| *party)
    }

    /// Until the sender hangs up, which is held like its bytes.
    async fn copy(
        &self,
        (sender, mut reading): (Party, ReadHalf<'_>),
        (receiver, mut writing): (Party, WriteHalf<'_>),
    ) -> io::Result<()> {
        let mut buffer = vec![0; 64 * 1024];
        loop {
            let read = reading.read(&mut buffer).await;
            self.until(false, Manner::Hold, sender, receiver).await;
            match read? {
                0 => return Ok(()),
                // If the receiver has gone, it is for the other direction to say so.
                length => _ = writing.write_all(&buffer[..length]).await,
            }
        }
    }

    async fn until(&self, is_cut: bool, manner: Manner, from: Party, to: Party) {
        let applies = |cut: &Cut| cut.manner == manner && cut.bars(from, to);
        let _ = self.cuts.subscribe().wait_for(|cuts| cuts.iter().any(applies) == is_cut).await;
    }
}
