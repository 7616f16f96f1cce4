//! Reads the annotations that steer traffic: Kubelane's, and other projects' for the same things.
//! None of them can make an object unreadable. A bad one becomes a message for an Event.

use kubelane_model::{
    MAX_BAD_ANNOTATIONS, MAX_PARTS, MAX_PORT_RANGES, Part, PortRange, Protocol, Scheduler, quote,
};

use super::Flaw;
use crate::wire::Metadata;

pub struct Annotations<'a> {
    metadata: &'a Metadata,
    bad: Vec<Box<str>>,
}

impl<'a> Annotations<'a> {
    pub fn of_service(metadata: &'a Metadata) -> Self {
        Self::new(metadata, "a Service", &SERVICE_KEYS)
    }

    pub fn of_slice(metadata: &'a Metadata) -> Self {
        Self::new(metadata, "an EndpointSlice", &[WEIGHT])
    }

    /// What is wrong with those that were read, and which of our prefix are unknown.
    pub fn into_bad(self) -> Box<[Box<str>]> {
        self.bad.into()
    }

    pub fn failover(&mut self) -> bool {
        let text = self.metadata.annotation(FAILOVER).unwrap_or("true");
        let value = text.trim().to_ascii_lowercase().parse().ok();
        value.or_else(|| self.refuse(FAILOVER, text, "true or false")).unwrap_or(true)
    }

    pub fn weight(&mut self) -> u16 {
        let mut keys = [WEIGHT, "service.cilium.io/weight"].into_iter();
        let Some((key, text)) = keys.find_map(|key| Some((key, self.text(key)?))) else { return 1 };
        let weight = text.parse().ok();
        weight.or_else(|| self.refuse(key, text, "a whole number from 0 to 65535")).unwrap_or(1)
    }

    /// The first of the annotations that is there decides. What cannot be honoured is random.
    pub fn scheduler(&mut self, has_affinity: bool) -> Option<Scheduler> {
        use Scheduler::{HashClient, HashFlow, Random, RoundRobin};
        let (key, expected, text) = SCHEDULERS
            .into_iter()
            .find_map(|(key, expected)| Some((key, expected, self.text(key)?)))?;
        let flags = self.text("kube-router.io/service.schedflags").unwrap_or_default();
        let scheduler = match (key, text.to_ascii_lowercase().as_str()) {
            (SCHEDULER, name) => Scheduler::ALL.into_iter().find(|it| it.as_str() == name),
            (CILIUM, "random") => Some(Random),
            (CILIUM, "maglev") if has_affinity => Some(HashClient),
            (CILIUM | CALICO, "maglev") | (LOXILB, "hash") => Some(HashFlow),
            (KUBE_ROUTER, "mh") if items(flags).any(|flag| flag == "flag-2") => Some(HashFlow),
            (KUBE_ROUTER, "sh" | "mh") | (LOXILB, "persist") => Some(HashClient),
            (KUBE_ROUTER, "rr" | "wrr") | (LOXILB, "rr" | "roundrobin") => Some(RoundRobin),
            _ => None,
        };
        scheduler.or_else(|| self.refuse(key, text, expected)).or(Some(Random))
    }

    /// The parts; or none, and the [stand-in](kubelane_model::Service::stand_in). To leave out only
    /// a bad part could send a canary all the traffic.
    pub fn split(&mut self) -> (Box<[Part]>, Option<Box<str>>) {
        let text = self.text(SPLIT).unwrap_or_default();
        match parts(text) {
            Ok(parts) => (parts, None),
            Err(expected) => {
                self.refuse::<()>(SPLIT, text, expected);
                ([].into(), stand_in(text))
            }
        }
    }

    /// A bad range is left out, and the others stay.
    pub fn port_ranges(&mut self) -> Box<[PortRange]> {
        let text = self.metadata.annotation(PORT_RANGES).unwrap_or_default();
        const ITEM: &str = "an item of service.kubelane.io/port-ranges";
        let mut items = items(text);
        let expected = "a range such as 10000-20000/UDP, of ports from 1 to 65535";
        let read = |item| port_range(item).or_else(|| self.refuse(ITEM, item, expected));
        let ranges = items.by_ref().take(MAX_PORT_RANGES).filter_map(read).collect();
        if let Some(item) = items.next() {
            self.refuse::<()>(ITEM, item, "among the first 64, which alone are served");
        }
        ranges
    }

    fn new(metadata: &'a Metadata, kind: &str, known: &[&str]) -> Self {
        let keys = metadata.annotations.iter().map(|entry| &*entry.key);
        let ours =
            keys.filter(|key| key.starts_with(PREFIX.as_bytes())).map(String::from_utf8_lossy);
        let unknown = ours.filter(|key| !known.contains(&&**key)).take(MAX_BAD_ANNOTATIONS / 2);
        let bad = unknown.map(|key| format!("{} is not known on {kind}", quote(&key)).into());
        Self { metadata, bad: bad.collect() }
    }

    /// An empty value, as a template leaves it, counts as none.
    fn text(&self, key: &str) -> Option<&'a str> {
        self.metadata.annotation(key).map(str::trim).filter(|text| !text.is_empty())
    }

    fn refuse<T>(&mut self, key: &'static str, text: &str, expected: &'static str) -> Option<T> {
        if self.bad.len() < MAX_BAD_ANNOTATIONS {
            self.bad.push(Flaw::new(key, text, expected).to_string().into());
        }
        None
    }
}

/// Separated by commas, or by lines as in a block of YAML.
fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', '\n']).map(str::trim).filter(|item| !item.is_empty())
}

/// The error says what was expected.
fn parts(text: &str) -> Result<Box<[Part]>, &'static str> {
    const LIST: &str = "a list such as web-stable=99.5,web-canary=0.5, with numbers up to 65535";
    let mut parts = Vec::<(Box<str>, f64)>::new();
    for item in items(text) {
        let (service, share) = part(item).ok_or(LIST)?;
        if parts.len() == MAX_PARTS {
            return Err("a list of at most 32 Services");
        }
        if parts.iter().any(|(other, _)| *other == service) {
            return Err("a list that names each Service once");
        }
        parts.push((service, share));
    }
    // Only their ratios count, so decimals are scaled until all are whole.
    let scaled = |scale: f64| {
        let whole = parts.iter().map(|(service, share)| {
            let whole = (share * scale).round() as u16;
            (f64::from(whole) / scale == *share)
                .then(|| Part { service: service.clone(), share: whole })
        });
        whole.collect()
    };
    let scales = [1.0, 10.0, 100.0, 1000.0, 10_000.0];
    scales.into_iter().find_map(scaled).ok_or("a list whose shares have fewer decimals")
}

fn part(item: &str) -> Option<(Box<str>, f64)> {
    let (name, share) = item.split_once('=')?;
    let share = share.strip_suffix('%').unwrap_or(share).trim().parse().ok()?;
    Some((service_name(name.trim())?, share)).filter(|_| (0.0..=65_535.0).contains(&share))
}

/// The first name with the largest number after it, whatever the punctuation. One without a number
/// comes last, and one with 0 never.
fn stand_in(text: &str) -> Option<Box<str>> {
    let words = text.split(|c: char| !c.is_alphanumeric() && !"-_./".contains(c));
    let mut words = words.filter(|word| word.contains(char::is_alphanumeric)).peekable();
    let mut largest = (0.0, "");
    while let Some(name) = words.next() {
        let number = words.next_if(|word| !word.starts_with(char::is_alphabetic));
        let digits =
            number.and_then(|it| it.split(|c: char| !c.is_ascii_digit() && c != '.').next());
        let share = digits.and_then(|it| it.parse().ok()).unwrap_or(f64::MIN_POSITIVE);
        if share > largest.0 {
            largest = (share, name);
        }
    }
    service_name(largest.1)
}

fn service_name(text: &str) -> Option<Box<str>> {
    let is_label = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    (is_label && (1..=63).contains(&text.len())).then(|| text.to_ascii_lowercase().into())
}

/// The protocol is TCP unless it is given, as in a Service's spec.
fn port_range(item: &str) -> Option<PortRange> {
    let (ports, name) = item.split_once('/').unwrap_or((item, "TCP"));
    let protocol = Protocol::from_name(name.trim())?;
    let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
    let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    (1..=last).contains(&first).then_some(PortRange { protocol, ports: first..=last })
}

const PREFIX: &str = "service.kubelane.io/";
const FAILOVER: &str = "service.kubelane.io/failover";
const PORT_RANGES: &str = "service.kubelane.io/port-ranges";
const SCHEDULER: &str = "service.kubelane.io/scheduler";
const SPLIT: &str = "service.kubelane.io/traffic-split";
const WEIGHT: &str = "service.kubelane.io/weight";
const SERVICE_KEYS: [&str; 9] = [
    FAILOVER,
    PORT_RANGES,
    SCHEDULER,
    SPLIT,
    // The controller's.
    "service.kubelane.io/azure-resource-groups",
    "service.kubelane.io/load-balancer-class",
    "service.kubelane.io/paused",
    "service.kubelane.io/release-address",
    "service.kubelane.io/rename-from-cluster",
];

const CILIUM: &str = "service.cilium.io/lb-algorithm";
const CALICO: &str = "lb.projectcalico.org/external-traffic-strategy";
const KUBE_ROUTER: &str = "kube-router.io/service.scheduler";
const LOXILB: &str = "loxilb.io/epselect";
const SCHEDULERS: [(&str, &str); 5] = [
    (SCHEDULER, "random, round-robin, hash-client or hash-flow; backends are picked at random"),
    (CILIUM, "random or maglev; backends are picked at random"),
    (CALICO, "maglev; backends are picked at random"),
    (KUBE_ROUTER, "rr, wrr, sh or mh; backends are picked at random"),
    (LOXILB, "rr, roundrobin, hash or persist; backends are picked at random"),
];

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::{Scheduler::*, *};

    fn read<T>(annotations: Value, read: impl Fn(&mut Annotations) -> T) -> (T, String) {
        let metadata = serde_json::from_value(json!({"annotations": annotations})).unwrap();
        let mut annotations = Annotations::of_service(&metadata);
        (read(&mut annotations), annotations.into_bad().join("\n"))
    }

    #[test]
    fn a_split_is_read_as_people_write_it() {
        let wanted =
            [("a", 95), ("b", 5)].map(|(name, share)| Part { service: name.into(), share });
        for text in [
            "a=95,b=5",
            " a = 95 , b = 5 ,",
            "A=95%, b=5 %",
            "a=9.5,b=.5",
            "a=0.95,b=0.050",
            "a=95\r\nb=05\r\n",
        ] {
            let split = read(json!({SPLIT: text}), |it| it.split());
            assert_eq!(split, ((wanted.clone().into(), None), String::new()), "{text}");
        }
    }

    #[test]
    fn a_bad_split_is_ignored_whole_and_names_a_stand_in() {
        let many = Vec::from_iter((0..33).map(|n| format!("s{n}=1"))).join(",");
        for (text, stand_in, expected) in [
            ("a=0.001,b=99.999", Some("b"), "fewer decimals"),
            ("a=0.0000001,b=1", Some("b"), "fewer decimals"),
            ("a=0,b=1OO", Some("b"), "such as"),
            ("a=0,b=NaN", Some("b"), "such as"),
            ("blue: 0, green: 100", Some("green"), "such as"),
            ("blue: 0", None, "such as"),
            ("a=5;b=95", Some("b"), "such as"),
            ("a=0,5,b=99,5", Some("b"), "such as"),
            (r#"{"a": 5, "b": 95}"#, Some("b"), "such as"),
            ("a=5,b_c=95", None, "such as"),
            ("a: 95, b: 5", Some("a"), "such as"),
            ("a=65536", Some("a"), "up to 65535"),
            ("other/a=1", None, "such as"),
            ("a=1,a=2", Some("a"), "each Service once"),
            (&many, Some("s0"), &format!("at most {MAX_PARTS}")),
        ] {
            let ((parts, found), bad) = read(json!({SPLIT: text}), |it| it.split());
            assert_eq!((parts.len(), found.as_deref()), (0, stand_in), "{text}");
            assert!(bad.contains(expected), "{bad}");
        }
    }

    #[test]
    fn each_projects_names_for_a_scheduler_are_read_and_ours_wins() {
        let flags = "kube-router.io/service.schedflags";
        for (annotations, wanted) in [
            (json!({SCHEDULER: " Round-Robin\n", CILIUM: "maglev"}), Some(RoundRobin)),
            (json!({SCHEDULER: "", CILIUM: "maglev"}), Some(HashFlow)),
            (json!({SCHEDULER: null}), None),
            (json!({CILIUM: "random"}), Some(Random)),
            (json!({CALICO: "Maglev"}), Some(HashFlow)),
            (json!({KUBE_ROUTER: "mh", flags: "flag-1"}), Some(HashClient)),
            (json!({KUBE_ROUTER: "mh", flags: "flag-1, flag-2"}), Some(HashFlow)),
            (json!({KUBE_ROUTER: "sh", flags: "flag-2"}), Some(HashClient)),
            (json!({LOXILB: "roundrobin"}), Some(RoundRobin)),
            (json!({LOXILB: "persist"}), Some(HashClient)),
        ] {
            assert_eq!(read(annotations, |it| it.scheduler(false)), (wanted, String::new()));
        }
        assert_eq!(read(json!({CILIUM: "maglev"}), |it| it.scheduler(true)).0, Some(HashClient));
        let bad = format!(
            r#"{KUBE_ROUTER} is "lc", not rr, wrr, sh or mh; backends are picked at random"#
        );
        assert_eq!(read(json!({KUBE_ROUTER: "lc"}), |it| it.scheduler(false)), (Some(Random), bad));
    }

    fn ranges(annotations: Value) -> (String, usize) {
        let (ranges, bad) = read(annotations, |it| it.port_ranges());
        let ranges = ranges.iter().map(|it| format!("{:?}/{} ", it.ports, it.protocol));
        (ranges.collect(), bad.lines().count())
    }

    #[test]
    fn a_bad_port_range_is_left_out_alone() {
        for (value, wanted, bad) in [
            (json!("1-9/UDP, 20 - 65535 / sctp,"), "1..=9/UDP 20..=65535/SCTP ", 0),
            (json!(8000), "8000..=8000/TCP ", 0),
            (json!("0-9,9-1,1-65536,1-9/ICMP,1-,5-6"), "5..=6/TCP ", 5),
            (json!("1,".repeat(9999)), &"1..=1/TCP ".repeat(MAX_PORT_RANGES), 1),
            (json!("x,".repeat(9999)), "", MAX_BAD_ANNOTATIONS),
        ] {
            assert_eq!(ranges(json!({PORT_RANGES: value})), (wanted.into(), bad));
        }
    }

    #[test]
    fn azures_high_availability_ports_open_no_port_of_a_pod() {
        let key = "service.beta.kubernetes.io/azure-load-balancer-enable-high-availability-ports";
        assert_eq!(ranges(json!({key: "true"})), (String::new(), 0));
    }

    #[test]
    fn a_bad_weight_counts_as_one() {
        let cilium = "service.cilium.io/weight";
        for (annotations, weight, bad) in [
            (json!({WEIGHT: 0, cilium: "7"}), 0, 0),
            (json!({cilium: " 65535 "}), 65_535, 0),
            (json!({WEIGHT: "-1"}), 1, 1),
            (json!({WEIGHT: 0.5, SCHEDULER: "random"}), 1, 2),
        ] {
            let metadata = serde_json::from_value(json!({"annotations": annotations})).unwrap();
            let mut annotations = Annotations::of_slice(&metadata);
            assert_eq!((annotations.weight(), annotations.into_bad().len()), (weight, bad));
        }
    }

    #[test]
    fn an_unknown_key_of_our_prefix_is_reported() {
        let annotations = json!({WEIGHT: "5", "service.kubelane.io/paused": "true", "other": ""});
        let bad = r#""service.kubelane.io/weight" is not known on a Service"#;
        assert_eq!(read(annotations, |_| ()).1, bad);
    }
}
