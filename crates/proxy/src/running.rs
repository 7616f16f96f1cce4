//! The settings and the kubeconfig of the proxy that runs on this host.
//!
//! A kubeconfig can run a program, and send any file to any server as a token. So its path is never
//! taken from `/configz`: any local user can listen on that port while the proxy is down. It comes
//! from a command line that the operating system vouches for.

use std::{
    error::Error,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use kubelane_daemon::{files::read_text, http::StatusCode};

use crate::{
    config::{self, Command, Config},
    platform::{Invocation, Native, Platform},
};

/// Asks `/configz`, at the default address of the metrics. Anyone may be listening there, so the
/// answer may shape what is shown, but never what is opened, run or sent. A proxy whose metrics are
/// at another address is known by its command line.
pub async fn config() -> Option<Config> {
    configz().await.or_else(|| trusted().into_iter().next())
}

async fn configz() -> Option<Config> {
    let body = get(METRICS_PORT, "/configz", Duration::from_secs(2)).await.ok()?;
    let body: serde_json::Value = serde_json::from_str(&body).ok()?;
    // kube-proxy answers there too, but in the shape of its own memory.
    let file = body.get("kubeproxy.config.k8s.io").filter(|it| it["clusterCIDR"].is_string())?;
    Config::of_untrusted_text("/configz", &file.to_string()).ok()
}

/// Gets a page of at most 1 MiB from 127.0.0.1.
pub async fn get(port: u16, path: &str, limit: Duration) -> Result<String, BoxError> {
    let address = (Ipv4Addr::LOCALHOST, port).into();
    let (status, text) = fetch(address, path, limit, config::MAX_FILE_BYTES as usize).await?;
    if status.is_success() { Ok(text) } else { Err(format!("{path} says {text}").into()) }
}

/// Where to call a server that listens there. As in Go, `[::]` stands for both families.
pub fn reachable(address: SocketAddr) -> SocketAddr {
    let on_loopback = (Ipv4Addr::LOCALHOST, address.port()).into();
    if address.ip().is_unspecified() { on_loopback } else { address }
}

/// It follows no redirect and uses no HTTP proxy.
pub async fn fetch(
    address: SocketAddr,
    path: &str,
    limit: Duration,
    max_bytes: usize,
) -> Result<(StatusCode, String), BoxError> {
    let request = async {
        let client = Client::builder(TokioExecutor::new()).build_http::<Empty<&[u8]>>();
        let (head, body) =
            client.get(format!("http://{address}{path}").parse()?).await?.into_parts();
        let body = Limited::new(body, max_bytes).collect().await?;
        Ok((head.status, String::from_utf8(body.to_bytes().into())?))
    };
    tokio::time::timeout(limit, request).await?
}

/// None if no proxy runs that may be trusted, or if its kubeconfig exists only in its container.
pub fn kubeconfig() -> Option<PathBuf> {
    let with_server = trusted().into_iter().filter(|config| config.manifests.is_empty());
    with_server.filter_map(|config| config.kubeconfig).find(|path| path.exists())
}

/// The settings of each proxy that may be trusted, from its command line, with whole paths.
pub fn trusted() -> Vec<Config> {
    Native::invocations().iter().filter_map(Invocation::config).collect()
}

impl Invocation {
    fn config(&self) -> Option<Config> {
        let flags = match self.arguments.split_first() {
            Some((command, flags)) if command == "proxy" => flags,
            _ => &self.arguments,
        };
        let read = |path: &Path| {
            let path = self.folder.join(path);
            let path = match (&self.root, path.strip_prefix("/")) {
                (Some(root), Ok(within)) => root.join(within),
                _ => path,
            };
            read_text(&path, config::MAX_FILE_BYTES)
        };
        let Command::Run(mut config) = config::parse_with(flags, Native::OS, read).ok()? else {
            return None;
        };
        for path in config.kubeconfig.iter_mut().chain(&mut config.manifests) {
            *path = self.folder.join(&*path);
        }
        Some(config)
    }
}

pub type BoxError = Box<dyn Error + Send + Sync>;

pub const METRICS_PORT: u16 = 10249;
