//! Connections that have not yet shown a certificate or a token. However many come, and however slowly they
//! speak, they hold only a share of the open files.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv6Addr, Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpListener;

const MOST: usize = 4096;
/// Each takes two files, so together they take a quarter.
const FILES_FOR_EACH: u64 = 8;

#[derive(Default)]
struct Waiting {
    /// Each address's, by the order of their arrival.
    by_address: HashMap<IpAddr, BTreeMap<u64, TcpStream>>,
    count: usize,
    arrivals: u64,
}

impl Waiting {
    fn remove(&mut self, address: IpAddr, arrival: u64) -> Option<TcpStream> {
        let theirs = self.by_address.get_mut(&address)?;
        let stream = theirs.remove(&arrival)?;
        if theirs.is_empty() {
            self.by_address.remove(&address);
        }
        self.count -= 1;
        Some(stream)
    }

    /// The oldest of the address that has most, so that a flood pushes out its own.
    fn evict(&mut self) -> Option<()> {
        let oldest = self
            .by_address
            .iter()
            .filter_map(|(address, theirs)| Some((*address, theirs.len(), *theirs.keys().next()?)));
        let (address, _, arrival) =
            oldest.max_by_key(|(_, count, arrival)| (*count, std::cmp::Reverse(*arrival)))?;
        self.remove(address, arrival)?.shutdown(Shutdown::Both).ok()
    }
}

pub struct Strangers {
    waiting: Arc<Mutex<Waiting>>,
    most: usize,
}

/// Its connection may be cut for as long as this lives, or until it is `known`.
pub struct Stranger {
    waiting: Arc<Mutex<Waiting>>,
    address: IpAddr,
    arrival: u64,
}

impl Strangers {
    pub fn new(open_files: u64) -> Self {
        Self { waiting: Arc::default(), most: MOST.min((open_files / FILES_FOR_EACH) as usize) }
    }

    pub fn count(&self) -> usize {
        self.waiting.lock().count
    }

    /// There is no stranger if the connection has gone already, or no file is left.
    pub async fn accept(
        &self,
        listener: &TcpListener,
    ) -> (tokio::net::TcpStream, SocketAddr, Option<Stranger>) {
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => {
                    let stranger = self.admit(&stream);
                    return (stream, peer, stranger);
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(500)).await;
                }
            }
        }
    }

    fn admit(&self, socket: impl AsFd) -> Option<Stranger> {
        let stream = TcpStream::from(socket.as_fd().try_clone_to_owned().ok()?);
        let address = match stream.peer_addr().ok()?.ip().to_canonical() {
            // One machine may have all of a /64.
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address => address,
        };
        let mut waiting = self.waiting.lock();
        if waiting.count >= self.most {
            waiting.evict();
        }
        (waiting.count, waiting.arrivals) = (waiting.count + 1, waiting.arrivals + 1);
        let arrival = waiting.arrivals;
        waiting.by_address.entry(address).or_default().insert(arrival, stream);
        Some(Stranger { waiting: self.waiting.clone(), address, arrival })
    }
}

impl Stranger {
    pub fn known(&self) {
        self.waiting.lock().remove(self.address, self.arrival);
    }
}

impl Drop for Stranger {
    fn drop(&mut self) {
        self.known();
    }
}
