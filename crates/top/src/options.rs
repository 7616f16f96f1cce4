//! The command line of `top`.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use kubelane_daemon::{
    flags::{self, Value},
    settings::{ConfigError, Values},
};
use kubelane_model::quote;

use crate::{Error, FLAGS};

pub struct Options {
    /// `NAMESPACE/NAME`, or a `NAME` in any namespace.
    pub service: Option<String>,
    pub namespace: Option<String>,
    pub json: bool,
    pub interval: Duration,
    pub address: Option<SocketAddr>,
    pub kubeconfig: Option<PathBuf>,
    pub manifests: Vec<PathBuf>,
}

impl Options {
    /// None if the user asks for help.
    pub fn parse(arguments: &[String]) -> Result<Option<Self>, Error> {
        let mut words = Vec::new();
        let given =
            flags::parse_with_words(FLAGS, arguments, &mut words).map_err(ConfigError::from)?;
        words.retain(|word| !word.is_empty());
        let values = Values::of_flags(&given, |_| Value::List(Vec::new()));
        if values.is_on("help") {
            return Ok(None);
        }
        let namespace = values.optional_text("namespace");
        let interval = values.is_given("interval").then(|| values.duration("interval"));
        let address = values.optional_text("address").map(|text| {
            text.parse().map_err(|_| values.mismatch("address", "IP:PORT", &quote(&text)))
        });
        let options = Self {
            service: service(&words, namespace.as_deref()).map_err(Error::Usage)?,
            namespace,
            json: values.choice("output", &[("", false), ("text", false), ("json", true)])?,
            interval: interval.transpose()?.unwrap_or(Duration::from_secs(1)),
            address: address.transpose()?,
            kubeconfig: values.optional_text("kubeconfig").map(Into::into),
            manifests: values.list("manifests").iter().map(Into::into).collect(),
        };
        if options.interval < Duration::from_millis(100) {
            return Err(values.refuse("interval", "it must be at least 100ms").into());
        } else if options.kubeconfig.is_some() && !options.manifests.is_empty() {
            return Err(Error::Usage("give either --manifests or --kubeconfig".into()));
        }
        Ok(Some(options))
    }
}

/// The text of `--help`, for a command started as `name`.
pub fn help(name: &str) -> String {
    format!(
        "Shows the Services' traffic on this node. Run it there, or in the proxy's pod.\n\n\
         Usage: {name} [SERVICE] [FLAGS]\n\n\
         SERVICE is NAMESPACE/NAME or NAME, and shows that Service's backends. On a\n\
         terminal the view is live; otherwise one snapshot is printed.\n\n\
         {}\n\
         Exits 0, or 1 if this node serves no such Service, and 2 on an error.\n",
        flags::help("Flags", FLAGS, |()| None),
    )
}

fn service(words: &[String], namespace: Option<&str>) -> Result<Option<String>, String> {
    let word = match words {
        [] => return Ok(None),
        [word] => word,
        [_, extra, ..] => {
            return Err(format!("unexpected argument {}; give one Service", quote(extra)));
        }
    };
    let whole = match (word.split_once('/'), namespace) {
        (None, Some(namespace)) => format!("{namespace}/{word}"),
        (Some((own, _)), Some(namespace)) if own != namespace => {
            return Err("the Service and --namespace name different namespaces".into());
        }
        _ => word.clone(),
    };
    let is_name = |part: &str| {
        !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    };
    match whole.splitn(2, '/').all(is_name) {
        true => Ok(Some(whole)),
        false => Err(format!("{} is no Service's name; write NAMESPACE/NAME", quote(&whole))),
    }
}
