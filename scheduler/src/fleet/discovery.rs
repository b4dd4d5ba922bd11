//! Finding workers that someone else starts and stops: by address, or by following a DNS name's
//! records.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    net::SocketAddr,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::future::join_all;
use tokio::{net::lookup_host, task::JoinSet, time};

use super::{Address, Dialer, Fleet, registry::WorkerEntry, watch::follow};

const LOOK_UP_EVERY: Duration = Duration::from_secs(2);
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(10);
const RECONNECT_AFTER: Duration = Duration::from_millis(500);

/// Keeps the fleet filled with the workers at these addresses, until the future is dropped.
pub async fn discover(fleet: &Arc<Fleet>, addresses: Vec<Address>, dialer: Dialer) {
    let mut discovery = Discovery::new(fleet, addresses, dialer);
    loop {
        let answers = join_all(discovery.names.iter().map(|name| look_up(&name.address))).await;
        discovery.update(answers);
        time::sleep(LOOK_UP_EVERY).await;
    }
}

async fn look_up(address: &Address) -> io::Result<Vec<SocketAddr>> {
    let lookup = lookup_host((address.host.as_str(), address.port));
    let records = time::timeout(LOOK_UP_TIMEOUT, lookup).await??;
    Ok(records.collect())
}

/// One of the addresses in `--workers`, and the workers that it stands for now.
struct DnsName {
    address: Address,
    socket_addrs: BTreeSet<SocketAddr>,
    /// While the name does not resolve, this entry in the list of workers says why.
    failure: Option<WorkerEntry>,
}

struct Discovery {
    fleet: Arc<Fleet>,
    dialer: Arc<Dialer>,
    names: Vec<DnsName>,
    /// A worker that two names stand for is followed once.
    entries: HashMap<SocketAddr, Weak<WorkerEntry>>,
    followers: JoinSet<()>,
}

impl Discovery {
    fn new(fleet: &Arc<Fleet>, addresses: Vec<Address>, dialer: Dialer) -> Self {
        let names = addresses
            .into_iter()
            .map(|address| DnsName {
                address,
                socket_addrs: BTreeSet::new(),
                failure: None,
            })
            .collect();
        Self {
            fleet: Arc::clone(fleet),
            dialer: Arc::new(dialer),
            names,
            entries: HashMap::new(),
            followers: JoinSet::new(),
        }
    }

    /// Takes one DNS answer for each name, in order.
    fn update(&mut self, answers: Vec<io::Result<Vec<SocketAddr>>>) {
        while self.followers.try_join_next().is_some() {}
        self.entries.retain(|_, entry| entry.strong_count() > 0);
        self.apply_answers(answers);
        self.mark_unlisted_workers();
        self.follow_new_workers();
    }

    fn apply_answers(&mut self, answers: Vec<io::Result<Vec<SocketAddr>>>) {
        let is_ready = |socket_addr: &SocketAddr| {
            let entry = self.entries.get(socket_addr).and_then(Weak::upgrade);
            entry.is_some_and(|entry| entry.is_ready())
        };
        for (name, answer) in self.names.iter_mut().zip(answers) {
            match answer {
                Ok(socket_addrs) => {
                    // A host with both kinds of address is one worker.
                    let has_v4 = socket_addrs.iter().any(SocketAddr::is_ipv4);
                    name.socket_addrs = socket_addrs
                        .into_iter()
                        .filter(|socket_addr| socket_addr.is_ipv4() == has_v4)
                        .collect();
                    name.failure = None;
                }
                // DNS itself may be down, so workers that answer are kept.
                Err(error) => {
                    name.socket_addrs.retain(is_ready);
                    let entry = name.failure.get_or_insert_with(|| {
                        self.fleet
                            .add_entry(name.address.to_string(), String::new())
                    });
                    entry.set_problem(format!("its name has no address: {error}"));
                }
            }
        }
    }

    fn mark_unlisted_workers(&self) {
        for (socket_addr, entry) in &self.entries {
            if let Some(entry) = entry.upgrade() {
                let is_listed = self
                    .names
                    .iter()
                    .any(|name| name.socket_addrs.contains(socket_addr));
                entry.unlisted.store(!is_listed, Relaxed);
            }
        }
    }

    fn follow_new_workers(&mut self) {
        for name in &self.names {
            for &socket_addr in &name.socket_addrs {
                if self.entries.contains_key(&socket_addr) {
                    continue;
                }
                let entry = Arc::new(self.fleet.add_entry(socket_addr.to_string(), String::new()));
                self.entries.insert(socket_addr, Arc::downgrade(&entry));
                let dialer = Arc::clone(&self.dialer);
                self.followers.spawn(keep_following(
                    entry,
                    dialer,
                    name.address.clone(),
                    socket_addr,
                ));
            }
        }
    }
}

async fn keep_following(
    entry: Arc<WorkerEntry>,
    dialer: Arc<Dialer>,
    address: Address,
    socket_addr: SocketAddr,
) {
    while !entry.unlisted.load(Relaxed) {
        let Err(disconnect) = follow(&entry, &dialer, &address, socket_addr).await;
        entry.set_problem(disconnect.to_string());
        time::sleep(RECONNECT_AFTER).await;
    }
    tracing::info!("worker {} has left {}", entry.name, address.host);
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;
    use crate::gate::Gate;

    #[tokio::test]
    async fn the_list_of_workers_follows_the_records() {
        let mut socket_addrs = Vec::new();
        for _ in 0..2 {
            let hangs_up = TcpListener::bind("127.0.0.1:0").await.unwrap();
            socket_addrs.push(hangs_up.local_addr().unwrap());
            tokio::spawn(async move { while hangs_up.accept().await.is_ok() {} });
        }
        let fleet = Arc::new(Fleet::new(
            Gate::open(1, Duration::MAX),
            Duration::from_secs(10),
            plimsoll_units::Bytes::mib(512),
            Default::default(),
        ));
        let mut discovery = Discovery::new(
            &fleet,
            vec!["workers:1".parse().unwrap(); 2],
            Dialer::with_new_secret(),
        );
        let first = socket_addrs[0];
        let second = socket_addrs[1];
        let twin = SocketAddr::new("::1".parse().unwrap(), first.port());
        let shown = |socket_addrs: &[SocketAddr]| {
            Vec::from_iter(socket_addrs.iter().map(ToString::to_string))
        };
        for (answers, expected) in [
            (
                vec![Ok(vec![twin, first]), Ok(vec![first])],
                shown(&[first]),
            ),
            (
                vec![Ok(vec![first, second]), Ok(vec![first])],
                shown(&[first, second]),
            ),
            (vec![Ok(vec![second]), Ok(vec![second])], shown(&[second])),
            (
                vec![Err(io::Error::other("no such name")), Ok(vec![])],
                vec!["workers:1".to_owned()],
            ),
            (vec![Ok(vec![first]), Ok(vec![])], shown(&[first])),
        ] {
            discovery.update(answers);
            let names = || Vec::from_iter(fleet.statuses().into_iter().map(|status| status.name));
            let list_matches = async {
                while names() != expected {
                    time::sleep(Duration::from_millis(10)).await;
                }
            };
            let outcome = time::timeout(Duration::from_secs(60), list_matches).await;
            assert!(outcome.is_ok(), "{:?}", names());
        }
    }
}
