//! Where a cluster's processes listen. Members must know each other's addresses before they start,
//! and all come back on theirs, so ports are fixed and it is the IP address that differs.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use super::Party;
use crate::Tenant;

pub const US: &str = "us-east-1";
pub const EU: &str = "eu-west-2";

/// The first two are in `US`, and the rest in `EU`.
pub const NODES: [&str; 5] = ["a", "b", "c", "d", "e"];

/// Below the ports that the kernel hands out.
const FIRST_PORT: u16 = 23_400;

#[derive(Clone, Copy)]
pub struct Site(pub Ipv4Addr);

impl Site {
    /// No other test, in this process or another, gets the address while the listener lives.
    pub fn reserve() -> (Self, TcpListener) {
        let attempt = |_| {
            let [x, y, z] = [(); 3].map(|()| rand::random_range(1..255));
            let site = Self(Ipv4Addr::new(127, x, y, z));
            TcpListener::bind(site.port(0)).ok().map(|listener| (site, listener))
        };
        (0..10).find_map(attempt).expect("no loopback address could be reserved")
    }

    pub fn member(self, seat: u16) -> SocketAddr {
        self.port(10 + seat)
    }

    pub fn admin(self, seat: u16) -> SocketAddr {
        self.port(20 + seat)
    }

    pub fn clients(self, node: &str) -> SocketAddr {
        self.port(30 + index(node))
    }

    pub fn peers(self, node: &str) -> SocketAddr {
        self.port(40 + index(node))
    }

    pub fn database(self) -> SocketAddr {
        self.port(60)
    }

    pub fn proxy(self, party: Party) -> SocketAddr {
        self.port(match party {
            Party::Node(node) => 50 + index(node),
            Party::Database => 61,
            Party::Member(seat) => 70 + seat,
        })
    }

    fn port(self, offset: u16) -> SocketAddr {
        (self.0, FIRST_PORT + offset).into()
    }
}

pub(super) fn region(node: &str) -> &'static str {
    if index(node) < 2 { US } else { EU }
}

fn index(node: &str) -> u16 {
    NODES.iter().position(|&name| name == node).unwrap() as u16
}

/// A tenant, whose clients may come to any node.
pub struct Everywhere {
    pub id: String,
    pub secret: String,
    pub site: Site,
}

impl Everywhere {
    pub fn at(&self, node: &str) -> Tenant {
        Tenant::new(&self.id, &self.secret, self.site.clients(node))
    }
}
