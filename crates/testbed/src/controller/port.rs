//! A controller's port for health and metrics.

use std::sync::atomic::{AtomicU16, Ordering};

use kubelane_sandbox::Namespace;

use crate::{Must, api::agent};

pub struct SecurePort {
    namespace: Namespace,
    number: u16,
}

impl SecurePort {
    /// Picks a port that no other controller of this process has.
    pub fn new(namespace: &Namespace) -> Self {
        static NEXT: AtomicU16 = AtomicU16::new(21000);
        Self::at(namespace, NEXT.fetch_add(1, Ordering::Relaxed))
    }

    pub fn at(namespace: &Namespace, number: u16) -> Self {
        Self { namespace: namespace.clone(), number }
    }

    /// The last one opens `/metrics`, by which tests follow the controller.
    pub fn flags(&self) -> [String; 3] {
        let open = "--authorization-always-allow-paths=*".into();
        ["--bind-address=127.0.0.1".into(), format!("--secure-port={}", self.number), open]
    }

    /// The status and body; `None` if nothing answers.
    pub fn get(&self, path: &str) -> Option<(u16, String)> {
        self.get_as(None, path)
    }

    /// Like [`Self::get`], with a bearer token.
    pub fn get_as(&self, token: Option<&str>, path: &str) -> Option<(u16, String)> {
        let mut request = agent().get(format!("https://127.0.0.1:{}{path}", self.number));
        if let Some(token) = token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let mut response =
            self.namespace.enter(|| request.call()).must("enter a namespace").ok()?;
        Some((response.status().as_u16(), response.body_mut().read_to_string().ok()?))
    }

    /// 0 for a metric with no samples; `None` if nothing answers.
    pub fn metric(&self, selector: &str) -> Option<f64> {
        Some(sum(&self.get("/metrics")?.1, selector).unwrap_or_default())
    }

    pub fn is_idle(&self) -> bool {
        self.metric("kubelane_controller_idle") == Some(1.0)
    }
}

fn sum(page: &str, selector: &str) -> Option<f64> {
    let (name, labels) = selector.trim_end_matches('}').split_once('{').unwrap_or((selector, ""));
    let samples = page.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
    let samples = samples.filter(|line| labels.split(',').all(|label| line.contains(label)));
    samples.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).reduce(|a, b| a + b)
}
