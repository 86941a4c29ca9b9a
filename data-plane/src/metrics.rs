//! The node's metrics. Those that Supabase Realtime has keep its names, so dashboards carry over.
//!
//! Series are read from the live tenants at each scrape, and so leave with them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::histogram::Histogram;

use crate::node::Node;
use crate::tenant::{Directory, Tenant, Usage};

const PAYLOAD_BUCKETS: [f64; 10] = [250.0, 500.0, 1e3, 3e3, 5e3, 1e4, 25e3, 1e5, 5e5, 3e6];

#[derive(Clone, Copy)]
pub(crate) enum Count {
    Joins,
    Events,
    PresenceEvents,
    DatabaseEvents,
    InputBytes,
    OutputBytes,
    HttpRequests,
    MalformedMessages,
    DroppedBroadcasts,
    UndeliverableBytes,
    SlowReaders,
    SkippedRows,
}

/// Shown as `realtime_channel_NAME` by tenant and `realtime_channel_global_NAME` for the node.
const INHERITED_COUNTS: [(Count, &str, &str); 6] = [
    (Count::Joins, "joins", "Well-formed joins, also those refused"),
    (Count::Events, "events", "Broadcasts sent, and copies delivered"),
    (Count::PresenceEvents, "presence_events", "Tracks, and states and diffs delivered"),
    (Count::DatabaseEvents, "db_events", "Postgres Changes delivered"),
    (Count::InputBytes, "input_bytes", "Bytes read from sockets"),
    (Count::OutputBytes, "output_bytes", "Bytes of channels' frames queued for sockets"),
];

/// Shown as `belfry_NAME_total`, for the node.
const OWN_COUNTS: [(Count, &str, &str); 6] = [
    (Count::SkippedRows, "skipped_rows", "Rows of realtime.messages that cannot be broadcast"),
    (Count::HttpRequests, "http_broadcast_requests", "HTTP broadcast requests with a good token"),
    (Count::MalformedMessages, "malformed_messages", "Messages dropped as malformed"),
    (Count::DroppedBroadcasts, "dropped_broadcasts", "Broadcasts from sockets that were refused"),
    (
        Count::UndeliverableBytes,
        "undeliverable_broadcasts",
        "Copies of bytes that no frame can carry",
    ),
    (Count::SlowReaders, "slow_readers_closed", "Sockets closed for reading too slowly"),
];

#[derive(Clone, Copy)]
pub(crate) enum MessageType {
    Broadcast,
    Presence,
}

/// Running totals, of one tenant or of the node.
pub(crate) struct Tally {
    counts: [AtomicU64; INHERITED_COUNTS.len() + OWN_COUNTS.len()],
    errors: Mutex<BTreeMap<&'static str, u64>>,
    payloads: [Histogram; 2],
}

impl Default for Tally {
    fn default() -> Self {
        let payloads = std::array::from_fn(|_| Histogram::new(PAYLOAD_BUCKETS));
        Self { counts: Default::default(), errors: Mutex::default(), payloads }
    }
}

impl Tally {
    pub(crate) fn add(&self, count: Count, amount: usize) {
        self.counts[count as usize].fetch_add(amount as u64, Ordering::Relaxed);
    }

    pub(crate) fn get(&self, count: Count) -> u64 {
        self.counts[count as usize].load(Ordering::Relaxed)
    }

    pub(crate) fn add_error(&self, code: &'static str) {
        *self.errors.lock().entry(code).or_default() += 1;
    }

    pub(crate) fn observe_payload(&self, message_type: MessageType, bytes: usize) {
        self.payloads[message_type as usize].observe(bytes as f64);
    }
}

pub(crate) struct NodeCollector {
    pub(crate) node: Arc<Node>,
    pub(crate) directory: Arc<Directory>,
}

impl fmt::Debug for NodeCollector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("NodeCollector")
    }
}

type Labels<'a> = Vec<(&'static str, &'a str)>;

impl Collector for NodeCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let tenants = self.directory.all();
        let by_tenant: Vec<_> =
            tenants.iter().map(|tenant| (labels_of(tenant), &tenant.usage.tally)).collect();
        let in_all = [(Labels::new(), &*self.node.tally)];
        encode_tallies(
            &mut encoder,
            "realtime_channel",
            "realtime_tenants_payload_size",
            &by_tenant,
        )?;
        encode_tallies(&mut encoder, "realtime_channel_global", "realtime_payload_size", &in_all)?;

        for (count, name, help) in OWN_COUNTS {
            let name = format!("belfry_{name}");
            let metric = encoder.encode_descriptor(&name, help, None, MetricType::Counter)?;
            ConstCounter::new(self.node.tally.get(count)).encode(metric)?;
        }

        self.encode_mesh(&mut encoder)?;

        let mut gauge = |name, help, series: &[(Labels, u64)]| {
            let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            series.iter().try_for_each(|(labels, value)| sample(&mut metric, labels, *value))
        };
        let by_tenant = |value: fn(&Usage) -> u64| -> Vec<_> {
            tenants.iter().map(|tenant| (labels_of(tenant), value(&tenant.usage))).collect()
        };
        let alone = |value| [(Labels::new(), value)];
        let connected = by_tenant(Usage::connections);
        let total = connected.iter().map(|(_, sockets)| sockets).sum();
        let help = "Sockets on this node that have joined a channel";
        gauge("realtime_connections_connected", help, &connected)?;
        gauge("realtime_connections_global_connected", help, &alone(total))?;
        let help = "Sockets on all nodes that have joined a channel";
        gauge(
            "realtime_connections_connected_cluster",
            help,
            &by_tenant(Usage::connections_everywhere),
        )?;
        let slots: Vec<_> = tenants
            .iter()
            .filter_map(|tenant| Some((labels_of(tenant), tenant.connect.retained_wal()?)))
            .collect();
        gauge(
            "realtime_tenants_connected",
            "Connect workers on this node",
            &alone(slots.len() as u64),
        )?;
        gauge(
            "belfry_slot_retained_bytes",
            "WAL that the slot of a Connect worker on this node holds",
            &slots,
        )?;
        let slots: Vec<_> = tenants
            .iter()
            .filter_map(|tenant| Some((labels_of(tenant), tenant.changes.retained_wal()?)))
            .collect();
        gauge(
            "belfry_changes_slot_retained_bytes",
            "WAL that the slot of a Changes worker on this node holds",
            &slots,
        )?;
        let bindings: Vec<_> = tenants
            .iter()
            .map(|tenant| (labels_of(tenant), tenant.changes.bindings() as u64))
            .collect();
        gauge(
            "realtime_subscriptions_manager_subscribers",
            "Postgres Changes bindings of this node's channels",
            &bindings,
        )?;
        let (linked, peers) = self.node.mesh.peer_counts();
        gauge("belfry_peers", "Other nodes that this one knows", &alone(peers as u64))?;
        gauge(
            "belfry_peers_linked",
            "Those with a link that works both ways",
            &alone(linked as u64),
        )?;
        let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
        gauge("belfry_tasks", "Tasks alive in this process", &alone(tasks as u64))?;
        gauge(
            "belfry_buffered_bytes",
            "What counts toward the memory budget",
            &alone(self.node.budget.used() as u64),
        )
    }
}

impl NodeCollector {
    fn encode_mesh(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let (mesh, kind) = (&self.node.mesh, MetricType::Counter);
        let help = "Broadcasts received from other nodes";
        mesh.received.encode(encoder.encode_descriptor(
            "belfry_peer_messages_received",
            help,
            None,
            kind,
        )?)?;
        let help = "Broadcasts sent to other nodes, by the receiving node's region";
        let mut metric =
            encoder.encode_descriptor("belfry_peer_messages_sent", help, None, kind)?;
        for (region, sent) in mesh.sent.lock().iter() {
            sent.encode(metric.encode_family(&[("peer_region", region.as_str())])?)?;
        }
        Ok(())
    }
}

fn labels_of(tenant: &Tenant) -> Labels<'_> {
    vec![("tenant", tenant.id.as_str())]
}

/// The counters are untyped, because the encoder would add `_total` to their inherited names.
fn encode_tallies(
    encoder: &mut DescriptorEncoder,
    prefix: &str,
    histogram_name: &str,
    tallies: &[(Labels, &Tally)],
) -> fmt::Result {
    for (count, name, help) in INHERITED_COUNTS {
        let name = format!("{prefix}_{name}");
        let mut metric = encoder.encode_descriptor(&name, help, None, MetricType::Unknown)?;
        for (labels, tally) in tallies {
            sample(&mut metric, labels, tally.get(count))?;
        }
    }

    let (name, help) = (format!("{prefix}_error"), "Refused joins, and channels ended by an error");
    let mut metric = encoder.encode_descriptor(&name, help, None, MetricType::Unknown)?;
    for (labels, tally) in tallies {
        for (&code, &errors) in tally.errors.lock().iter() {
            sample(&mut metric, &[labels, &[("code", code)][..]].concat(), errors)?;
        }
    }

    let help = "Bytes of the payloads that clients sent";
    let mut metric =
        encoder.encode_descriptor(histogram_name, help, None, MetricType::Histogram)?;
    for (labels, tally) in tallies {
        for (histogram, name) in tally.payloads.iter().zip(["broadcast", "presence"]) {
            let labels = [labels, &[("message_type", name)][..]].concat();
            histogram.encode(metric.encode_family(&labels)?)?;
        }
    }
    Ok(())
}

fn sample(metric: &mut MetricEncoder, labels: &Labels, value: u64) -> fmt::Result {
    metric.encode_family(labels)?.encode_gauge(&value)
}
