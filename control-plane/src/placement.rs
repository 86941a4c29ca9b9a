//! Which node runs a tenant's worker, as a pure function.
//!
//! The better of two drawn at random spreads load almost as well as the best of all, and does not
//! send everything to one node while loads are stale.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

/// What a worker placed a moment ago is taken to add to a load that cannot show it yet.
const LOAD_PER_NEW_WORKER: f64 = 0.002;

const REGIONS: [(&str, &[&str]); 5] = [
    ("us-east-1", &["us-east-1", "us-east-2", "ca-central-1", "sa-east-1"]),
    ("us-west-1", &["us-west-1", "us-west-2"]),
    (
        "eu-west-2",
        &["eu-west-1", "eu-west-2", "eu-west-3", "eu-central-1", "eu-central-2", "eu-north-1"],
    ),
    (
        "ap-southeast-1",
        &["ap-southeast-1", "ap-east-1", "ap-northeast-1", "ap-northeast-2", "ap-south-1"],
    ),
    ("ap-southeast-2", &["ap-southeast-2"]),
];

#[derive(Clone, Debug)]
pub struct PlacementSettings {
    /// From a tenant's region to the one whose nodes run its workers, if its own has none.
    pub region_mapping: HashMap<String, String>,
    /// Within one of these, a tenant draws the same two nodes.
    pub bucket: Duration,
    /// A node that has been up for less has no load to compare.
    pub uptime_threshold: Duration,
}

impl Default for PlacementSettings {
    fn default() -> Self {
        let pairs = REGIONS
            .iter()
            .flat_map(|&(to, from)| from.iter().map(move |&from| (from.into(), to.into())));
        Self {
            region_mapping: pairs.collect(),
            bucket: Duration::from_secs(60),
            uptime_threshold: Duration::from_secs(300),
        }
    }
}

/// A node that is up.
#[derive(Clone, Debug)]
pub(crate) struct Candidate<'a> {
    pub(crate) name: &'a str,
    pub(crate) region: &'a str,
    pub(crate) load: f64,
    pub(crate) uptime: Duration,
    /// Within the last bucket.
    pub(crate) new_workers: usize,
}

pub(crate) struct Claim<'a> {
    pub(crate) tenant: &'a str,
    pub(crate) region: Option<&'a str>,
    pub(crate) claimant: &'a str,
    /// Since the Unix epoch.
    pub(crate) now: Duration,
}

/// `nodes` are sorted by name. `None` only if there are none.
pub(crate) fn place<'a>(
    settings: &PlacementSettings,
    claim: &Claim,
    nodes: &[Candidate<'a>],
) -> Option<&'a str> {
    let pools = [
        home_nodes(settings, claim.region, nodes),
        nodes.iter().filter(|node| node.name == claim.claimant).collect(),
        // The claimant is draining.
        nodes.iter().collect(),
    ];
    let pool = pools.into_iter().find(|pool| !pool.is_empty())?;

    let bucket = claim.now.as_millis() / settings.bucket.as_millis().max(1);
    let first = draw((claim.tenant, bucket, 1), pool.len());
    let second = (first + 1 + draw((claim.tenant, bucket, 2), pool.len() - 1)) % pool.len();
    let load = |node: &Candidate| {
        (node.uptime >= settings.uptime_threshold)
            .then_some(node.load + node.new_workers as f64 * LOAD_PER_NEW_WORKER)
    };
    let chosen = match (load(pool[first]), load(pool[second])) {
        (Some(first_load), Some(second_load)) if second_load < first_load => second,
        (Some(_), Some(_)) => first,
        // A fresh node looks idle, and would win every draw.
        _ => draw(claim.tenant, pool.len()),
    };
    Some(pool[chosen].name)
}

/// The nodes in a tenant's own region, or else those in the region that it maps to.
pub(crate) fn home_nodes<'a, 'b>(
    settings: &PlacementSettings,
    region: Option<&str>,
    nodes: &'b [Candidate<'a>],
) -> Vec<&'b Candidate<'a>> {
    let mapped = region.and_then(|own| {
        settings.region_mapping.iter().find(|(from, _)| from.eq_ignore_ascii_case(own))
    });
    let in_region = |region: &str| {
        Vec::from_iter(nodes.iter().filter(|node| region.eq_ignore_ascii_case(node.region)))
    };
    let regions = region.into_iter().chain(mapped.map(|(_, to)| to.as_str()));
    regions.map(in_region).find(|pool| !pool.is_empty()).unwrap_or_default()
}

/// Only the leader draws, so releases need not agree on the hash.
fn draw(seed: impl Hash, below: usize) -> usize {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    (hasher.finish() % below.max(1) as u64) as usize
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const NAMES: [&str; 8] = ["a", "b", "c", "d", "e", "f", "g", "h"];
    const TENANTS: usize = 400;

    fn node(name: &'static str, region: &'static str) -> Candidate<'static> {
        Candidate { name, region, load: 0.3, uptime: Duration::from_secs(600), new_workers: 0 }
    }

    fn place_one<'a>(
        region: Option<&str>,
        claimant: &str,
        nodes: &[Candidate<'a>],
    ) -> Option<&'a str> {
        let claim = Claim { tenant: "shop", region, claimant, now: Duration::ZERO };
        place(&PlacementSettings::default(), &claim, nodes)
    }

    /// How many of a crowd of tenants each node gets, all within one bucket.
    fn shares(mut nodes: Vec<Candidate>, seconds: u64) -> Vec<usize> {
        let settings = PlacementSettings::default();
        for tenant in 0..TENANTS {
            let (tenant, now) = (&format!("{seconds}-{tenant}"), Duration::from_secs(seconds));
            let name =
                place(&settings, &Claim { tenant, region: Some("r"), claimant: "a", now }, &nodes);
            nodes.iter_mut().find(|node| Some(node.name) == name).unwrap().new_workers += 1;
        }
        nodes.iter().map(|node| node.new_workers).collect()
    }

    fn nodes(count: usize) -> Vec<Candidate<'static>> {
        NAMES[..count].iter().map(|name| node(name, "r")).collect()
    }

    #[test]
    fn the_tenants_own_region_comes_first_then_the_mapped_one_then_the_claimant() {
        let nodes = [node("a", "us-east-1"), node("b", "eu-west-2"), node("c", "eu-north-1")];
        assert_eq!(place_one(Some("eu-north-1"), "a", &nodes), Some("c"));
        assert_eq!(place_one(Some("EU-Central-1"), "a", &nodes), Some("b"));
        assert_eq!(place_one(Some("ap-south-1"), "c", &nodes), Some("c"));
        assert_eq!(place_one(None, "b", &nodes), Some("b"));
        assert_eq!(place_one(None, "draining", &nodes[..1]), Some("a"));
        assert_eq!(place_one(None, "a", &[]), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(32) })]

        #[test]
        fn claims_in_one_bucket_agree_whoever_makes_them(
            tenant in "[a-z]{8}", loads in prop::collection::vec(0.0..1.0, 1..8), minute in 0..1_000_000_u64,
        ) {
            let nodes: Vec<_> =
                nodes(loads.len()).into_iter().zip(loads).map(|(node, load)| Candidate { load, ..node }).collect();
            let answers = [("a", 0), ("b", 59)].map(|(claimant, second)| {
                let now = Duration::from_secs(minute * 60 + second);
                place(&PlacementSettings::default(), &Claim { tenant: &tenant, region: Some("r"), claimant, now }, &nodes)
            });
            prop_assert!(answers[0].is_some() && answers[0] == answers[1]);
        }

        #[test]
        fn a_busy_node_gets_fewer_tenants_than_any_other(count in 2..8_usize, seconds in any::<u32>()) {
            let mut nodes = nodes(count);
            nodes[0].load = 0.8;
            let shares = shares(nodes, seconds.into());
            prop_assert!(shares[1..].iter().all(|&share| share > 2 * shares[0]), "{shares:?}");
        }

        #[test]
        fn a_fresh_or_idle_node_does_not_get_them_all(
            count in 2..8_usize, seconds in any::<u32>(), uptime in prop_oneof![0..300_u64, 300..900_u64],
        ) {
            let mut nodes = nodes(count);
            nodes[0] = Candidate { load: 0.0, uptime: Duration::from_secs(uptime), ..node("a", "r") };
            let shares = shares(nodes, seconds.into());
            prop_assert!(shares[0] > 0 && shares[0] < TENANTS * 3 / 4, "{shares:?}");
        }
    }
}
